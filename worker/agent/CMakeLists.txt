# What needs no processes, and so has unit tests.
add_library(ballast_agent_logic STATIC
  keeper/environment.cc keeper/exit_report.cc keeper/script_account.cc keeper/shutdown.cc
  link/network.cc
  peer/peer_channel.cc peer/peer_server.cc
  snapshots/shard_exchange.cc snapshots/snapshot_store.cc
  staging/mirror.cc staging/scratch.cc
  watch/watchdog.cc)
target_link_libraries(ballast_agent_logic PUBLIC ballast_remote)
target_precompile_headers(ballast_agent_logic REUSE_FROM ballast_rpc)

add_executable(ballast-agent
  agent.cc main.cc
  command/command_group.cc
  export/exporter.cc
  keeper/keeper.cc keeper/log_pump.cc keeper/python_hook.cc keeper/script_process.cc
  keeper/script_saver.cc keeper/script_socket.cc
  link/server_link.cc
  snapshots/copier.cc
  staging/checkpoint_upload.cc staging/node_storage.cc staging/plan_upload.cc staging/stage_in.cc
  staging/transfers.cc staging/workdir.cc
  task/group.cc task/held_checkpoints.cc task/launcher.cc
  trainer/trainer_group.cc
  watch/process_tree.cc)
include(EmbedFiles)
embed_files(keeper/python ${CMAKE_CURRENT_BINARY_DIR}/python_hook.inc)
target_include_directories(ballast-agent SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(ballast-agent PRIVATE ballast_agent_logic ballast_rpc)
target_precompile_headers(ballast-agent REUSE_FROM ballast_rpc)

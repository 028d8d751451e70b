# What needs no processes, and so has unit tests.
add_library(ballast_agent_logic STATIC
  keeper/environment.cc keeper/last_words.cc keeper/script_account.cc
  script_watchdog.cc snapshot_store.cc watchdog.cc)
target_link_libraries(ballast_agent_logic PUBLIC ballast_rpc)
target_precompile_headers(ballast_agent_logic REUSE_FROM ballast_rpc)

add_executable(ballast-agent
  keeper/keeper.cc keeper/log_pump.cc keeper/python_hook.cc keeper/script_process.cc keeper/script_saver.cc
  keeper/script_socket.cc
  main.cc agent.cc command_group.cc group.cc held_checkpoints.cc launcher.cc network.cc
  process_group.cc process_tree.cc server_link.cc)
include(EmbedFiles)
embed_files(keeper/python ${CMAKE_CURRENT_BINARY_DIR}/python_hook.inc)
target_include_directories(ballast-agent SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(ballast-agent PRIVATE ballast_agent_logic ballast_rpc)
target_precompile_headers(ballast-agent REUSE_FROM ballast_rpc)

add_executable(ballast-rescue rescue.cc)
target_link_libraries(ballast-rescue PRIVATE ballast_common)
target_precompile_headers(ballast-rescue REUSE_FROM ballast_messages)

# What needs no processes, and so has unit tests.
add_library(ballast_agent_logic STATIC snapshot_store.cc watchdog.cc)
target_link_libraries(ballast_agent_logic PUBLIC ballast_common)

add_executable(ballast-agent
  main.cc agent.cc held_checkpoints.cc launcher.cc network.cc process_group.cc server_link.cc)
target_link_libraries(ballast-agent PRIVATE ballast_agent_logic ballast_rpc)
target_precompile_headers(ballast-agent REUSE_FROM ballast_rpc)

add_executable(ballast-rescue rescue.cc)
target_link_libraries(ballast-rescue PRIVATE ballast_common)

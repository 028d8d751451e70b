add_executable(ballast-agent main.cc agent.cc process_group.cc server_link.cc)
target_link_libraries(ballast-agent PRIVATE ballast_rpc)
target_precompile_headers(ballast-agent REUSE_FROM ballast_rpc)

add_executable(ballast-bench-server load/fleet.cc load/history.cc load/main.cc load/test_server.cc)
target_link_libraries(ballast-bench-server PRIVATE ballast_server_logic)
target_precompile_headers(ballast-bench-server REUSE_FROM ballast_rpc)

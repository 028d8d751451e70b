add_executable(ballast-rescue main.cc)
target_link_libraries(ballast-rescue PRIVATE ballast_common)
target_precompile_headers(ballast-rescue REUSE_FROM ballast_messages)

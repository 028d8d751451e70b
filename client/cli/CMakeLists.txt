include(EmbedFiles)

add_executable(ballast
  main.cc admin_commands.cc check_command.cc client.cc export_command.cc job_commands.cc list_commands.cc
  logs_command.cc output.cc progress.cc show_command.cc since.cc supervisor.cc)
target_link_libraries(ballast PRIVATE ballast_job_file ballast_rpc)
target_precompile_headers(ballast REUSE_FROM ballast_rpc)

embed_files(shells ${CMAKE_CURRENT_BINARY_DIR}/shells.inc)
target_sources(ballast PRIVATE completion.cc)
target_include_directories(ballast SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

include(EmbedFiles)

add_executable(ballast
  main.cc admin_commands.cc check_command.cc client.cc code_files.cc compare_command.cc conversion.cc
  download.cc export_command.cc job_commands.cc list_commands.cc logs.cc node_export.cc output.cc
  page_link.cc progress.cc show_command.cc since.cc supervisor.cc sweep_commands.cc text_commands.cc upload.cc)
find_library(GIT2_LIBRARY git2 REQUIRED)
target_link_libraries(ballast PRIVATE ballast_export ${GIT2_LIBRARY})
target_precompile_headers(ballast REUSE_FROM ballast_rpc)

embed_files(shells ${CMAKE_CURRENT_BINARY_DIR}/shells.inc)
target_sources(ballast PRIVATE completion.cc)
target_include_directories(ballast SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

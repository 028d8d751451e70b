find_package(SQLiteCpp CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)
include(EmbedFiles)

# The logic, which tests drive with a clock of their own.
add_library(ballast_server_logic STATIC
  core/cluster.cc core/core.cc core/endings.cc core/janitor.cc core/lifecycle.cc core/nodes.cc
  core/parts.cc core/queue.cc core/readers.cc core/reconcile.cc core/reports.cc core/requests.cc
  core/search.cc core/sweep.cc core/tasks.cc core/watchers.cc
  metrics/job_series.cc metrics/metrics.cc
  recovery/command_diagnosis.cc recovery/diagnosis.cc recovery/memory_rungs.cc recovery/policy.cc
  scheduler/packing.cc scheduler/scheduler.cc
  store/database.cc store/history.cc store/steps.cc store/store.cc)
target_link_libraries(ballast_server_logic PUBLIC ballast_rpc SQLiteCpp prometheus-cpp::core)

embed_files(web/static ${CMAKE_CURRENT_BINARY_DIR}/static_files.inc)
add_executable(ballast-server
  main.cc
  api/admin_calls.cc api/agent_service.cc api/auth.cc api/job_calls.cc api/pages.cc api/reading_calls.cc
  api/transport.cc
  web/http_server.cc web/json_api.cc)
target_include_directories(ballast-server SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR} ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(ballast-server PRIVATE
  ballast_server_logic gRPC::grpc++_reflection OpenSSL::SSL OpenSSL::Crypto
  # Nothing calls it: it registers itself for reflection.
  $<LINK_LIBRARY:WHOLE_ARCHIVE,health_messages>)

target_precompile_headers(ballast_server_logic REUSE_FROM ballast_rpc)
target_precompile_headers(ballast-server REUSE_FROM ballast_rpc)

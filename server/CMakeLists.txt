find_package(SQLiteCpp CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)
include(EmbedFiles)

# The logic, which tests drive with a clock of their own.
add_library(ballast_server_logic STATIC
  cluster/cluster.cc cluster/deaths.cc cluster/exports.cc cluster/nodes.cc cluster/probes.cc
  cluster/queue.cc cluster/sweeps.cc
  core/core.cc core/readers.cc core/watchers.cc
  job/attempt_end.cc job/checkpoints.cc job/edit.cc job/forks.cc job/holders.cc job/orders.cc
  job/progress.cc job/replay.cc
  job/reconcile.cc job/reports.cc job/requests.cc job/states.cc job/task_end.cc job/tasks.cc
  metrics/job_series.cc metrics/metrics.cc
  recovery/diagnosis.cc recovery/memory_fallback.cc recovery/policy.cc
  scheduler/packing.cc scheduler/scheduler.cc
  storage/janitor.cc storage/search.cc storage/cleanup.cc storage/upload_index.cc
  store/database.cc store/evaluations.cc store/exports.cc store/forks.cc store/history.cc
  store/outbox.cc store/search.cc store/steps.cc store/store.cc
  sweep/ranking.cc sweep/sharing.cc)
target_link_libraries(ballast_server_logic PUBLIC ballast_export SQLiteCpp prometheus-cpp::core)

embed_files(web/static ${CMAKE_CURRENT_BINARY_DIR}/static_files.inc)
# The page's charts. Compressed, it is under a third of the size.
find_file(PLOTLY_JS plotly.min.js PATHS ${Python3_SITELIB}/plotly/package_data REQUIRED)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/libraries)
execute_process(COMMAND gzip --no-name INPUT_FILE ${PLOTLY_JS}
  OUTPUT_FILE ${CMAKE_CURRENT_BINARY_DIR}/plotly.gz COMMAND_ERROR_IS_FATAL ANY)
file(COPY_FILE ${CMAKE_CURRENT_BINARY_DIR}/plotly.gz ${CMAKE_CURRENT_BINARY_DIR}/libraries/plotly.min.js
  ONLY_IF_DIFFERENT)
embed_files(${CMAKE_CURRENT_BINARY_DIR}/libraries ${CMAKE_CURRENT_BINARY_DIR}/libraries.inc)
add_executable(ballast-server
  main.cc
  api/admin_calls.cc api/agent_service.cc api/auth.cc api/comparison.cc api/export_calls.cc
  api/job_calls.cc api/object_calls.cc api/pages.cc api/reading_calls.cc api/rows.cc
  api/sweep_calls.cc api/transport.cc api/upload_calls.cc
  report/integration.cc report/news.cc report/reporter.cc
  web/changes.cc web/http_server.cc web/json_api.cc web/submission.cc)
target_include_directories(ballast-server SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR} ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(ballast-server PRIVATE
  ballast_server_logic gRPC::grpc++_reflection OpenSSL::SSL OpenSSL::Crypto
  # Nothing calls it: it registers itself for reflection.
  $<LINK_LIBRARY:WHOLE_ARCHIVE,health_messages>)

target_precompile_headers(ballast_server_logic REUSE_FROM ballast_rpc)
target_precompile_headers(ballast-server REUSE_FROM ballast_rpc)

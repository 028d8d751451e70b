add_library(ballast_common STATIC
  base/files.cc base/proto_json.cc base/suggest.cc base/units.cc base/version.cc
  checkpoint/finite.cc checkpoint/manifest.cc checkpoint/retention.cc
  checkpoint/script_checkpoint.cc checkpoint/snapshot_slot.cc
  data/batch_order.cc data/vocabulary.cc
  ipc/descriptors.cc ipc/line_channel.cc ipc/process.cc ipc/shared_memory.cc
  job/command_job.cc job/description.cc job/environment.cc job/memory_advice.cc job/plan_child.cc
  job/results.cc job/room_watch.cc job/run_length.cc job/schedule.cc job/spec.cc job/spec_fields.cc
  machine/cards.cc machine/gpus.cc machine/machine.cc
  storage/checksum.cc storage/fence.cc storage/folder_store.cc storage/job_folder.cc
  storage/journal.cc storage/object_store.cc storage/rank_log.cc)
set_property(SOURCE base/version.cc PROPERTY COMPILE_DEFINITIONS BALLAST_VERSION="${PROJECT_VERSION}")
target_link_libraries(ballast_common PUBLIC
  ballast_messages absl::cord absl::flat_hash_map absl::statusor absl::str_format absl::strings
  absl::time nlohmann_json::nlohmann_json ${XXHASH_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS})
target_precompile_headers(ballast_common REUSE_FROM ballast_messages)

if(NOT BALLAST_CUDA)
  find_package(yaml-cpp CONFIG REQUIRED)
  add_library(ballast_job_file STATIC
    job_file/foreign_names.cc job_file/job_file.cc job_file/sweep.cc job_file/yaml_reader.cc job_file/yaml_text.cc)
  target_link_libraries(ballast_job_file PUBLIC ballast_common service_messages PRIVATE yaml-cpp::yaml-cpp)
  target_precompile_headers(ballast_job_file REUSE_FROM ballast_messages)

  add_library(ballast_rpc STATIC rpc/command_line.cc rpc/rpc.cc)
  target_link_libraries(ballast_rpc PUBLIC ballast_common ballast_services CLI11::CLI11)
  # CLI11_COMPILE: its definitions are compiled once, in rpc/command_line.cc.
  target_compile_definitions(ballast_rpc PUBLIC BALLAST_VERSION="${PROJECT_VERSION}" CLI11_COMPILE)
  # The server, the agent and the CLI reuse this.
  target_precompile_headers(ballast_rpc PRIVATE <cmake/precompiled/services.h>)

  find_package(OpenSSL REQUIRED)
  find_library(AWS_CORE_LIBRARY aws-cpp-sdk-core REQUIRED)
  find_library(AWS_S3_LIBRARY aws-cpp-sdk-s3 REQUIRED)
  find_library(AWS_CRT_LIBRARY aws-crt-cpp REQUIRED)
  add_library(ballast_remote STATIC
    remote/file_tree.cc remote/inputs.cc remote/s3_inputs.cc remote/s3_store.cc remote/server_store.cc)
  target_link_libraries(ballast_remote PUBLIC ballast_rpc OpenSSL::Crypto
    PRIVATE ${AWS_S3_LIBRARY} ${AWS_CORE_LIBRARY} ${AWS_CRT_LIBRARY})
  target_precompile_headers(ballast_remote REUSE_FROM ballast_rpc)

  add_library(ballast_export STATIC export/export_task.cc export/model_card.cc)
  target_link_libraries(ballast_export PUBLIC ballast_job_file ballast_remote)
  target_precompile_headers(ballast_export REUSE_FROM ballast_rpc)
endif()

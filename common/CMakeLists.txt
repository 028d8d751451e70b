add_library(ballast_common STATIC
  command_job.cc environment.cc fence.cc finite.cc job_folder.cc rank_log.cc script_checkpoint.cc
  checksum.cc descriptors.cc files.cc gpus.cc journal.cc line_channel.cc machine.cc manifest.cc process.cc
  proto_json.cc retention.cc shared_memory.cc snapshot_slot.cc spec.cc suggest.cc units.cc version.cc)
set_property(SOURCE version.cc PROPERTY COMPILE_DEFINITIONS BALLAST_VERSION="${PROJECT_VERSION}")
target_link_libraries(ballast_common PUBLIC
  ballast_messages absl::cord absl::flat_hash_map absl::statusor absl::str_format absl::strings
  absl::time nlohmann_json::nlohmann_json ${XXHASH_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS})
target_precompile_headers(ballast_common REUSE_FROM ballast_messages)

if(NOT BALLAST_CUDA)
  add_library(ballast_rpc STATIC command_line.cc rpc.cc)
  target_link_libraries(ballast_rpc PUBLIC ballast_common ballast_services CLI11::CLI11)
  # CLI11_COMPILE: its definitions are compiled once, in command_line.cc.
  target_compile_definitions(ballast_rpc PUBLIC BALLAST_VERSION="${PROJECT_VERSION}" CLI11_COMPILE)
  # The server, the agent and the CLI reuse this.
  target_precompile_headers(ballast_rpc PRIVATE
    <filesystem> <absl/status/statusor.h> <absl/strings/str_format.h>
    <google/protobuf/generated_message_reflection.h> <google/protobuf/map_field.h>
    <google/protobuf/message.h> <grpcpp/grpcpp.h>)
endif()

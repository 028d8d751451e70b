# add_protos(TARGET FOLDER NAME... [GRPC]) compiles the messages of each FOLDER/NAME.proto into a
# library; or with GRPC, its services.
function(add_protos target folder)
  cmake_parse_arguments(PARSE_ARGV 2 arg GRPC "" "")
  file(GLOB every_proto ${folder}/*.proto)
  set(sources)
  foreach(name IN LISTS arg_UNPARSED_ARGUMENTS)
    set(stem ${CMAKE_CURRENT_BINARY_DIR}/${folder}/${name})
    set(outputs ${stem}.pb.cc ${stem}.pb.h)
    set(flags --cpp_out=${CMAKE_CURRENT_BINARY_DIR})
    if(arg_GRPC)
      set(outputs ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
      set(flags --grpc_out=${CMAKE_CURRENT_BINARY_DIR}
        --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
    endif()
    add_custom_command(OUTPUT ${outputs} DEPENDS ${every_proto}
      COMMAND protobuf::protoc -I${CMAKE_CURRENT_SOURCE_DIR} ${flags} ${folder}/${name}.proto)
    list(APPEND sources ${outputs})
  endforeach()
  add_library(${target} STATIC ${sources})
  target_include_directories(${target} SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
  target_compile_options(${target} PRIVATE -w)
  target_link_libraries(${target} PUBLIC protobuf::libprotobuf)
endfunction()

add_protos(ballast_messages ballast/v1 spec records state plan manifest rank)
# All that links neither gRPC nor LibTorch reuses this.
target_precompile_headers(ballast_messages PRIVATE
  <algorithm> <filesystem> <functional> <absl/container/flat_hash_map.h> <absl/status/statusor.h>
  <absl/strings/str_format.h> <absl/strings/str_join.h> <absl/strings/str_split.h>
  <google/protobuf/generated_message_reflection.h> <google/protobuf/generated_message_tctable_impl.h>
  <google/protobuf/map_field.h> <google/protobuf/message.h> <google/protobuf/wire_format.h>)
if(NOT BALLAST_CUDA)
  add_protos(health_messages grpc/health/v1 health)
  add_protos(service_messages ballast/v1 coordinator agent keeper peer script storage store)
  add_protos(ballast_services ballast/v1 coordinator agent storage GRPC)
  target_link_libraries(service_messages PUBLIC ballast_messages)
  target_link_libraries(ballast_services PUBLIC service_messages gRPC::grpc++)
  foreach(target health_messages service_messages ballast_services)
    target_precompile_headers(${target} REUSE_FROM ballast_messages)
  endforeach()
endif()

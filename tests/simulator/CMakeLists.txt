# docs/simulator.md describes these. None is installed.
include(Nvcc)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulator)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulator)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INSTALL_RPATH $ORIGIN)
link_libraries(LibTorch::CudaHeaders)
add_compile_options(-march=x86-64-v3 -fno-semantic-interposition)

# nvcc unrolls loops that the host's compiler will not.
set(plain -Wno-pass-failed -fno-math-errno)
set(traced ${plain} -O1 -fsanitize-coverage=func,trace-loads,trace-stores)
foreach(kind plain traced)
  add_library(simulator_${kind}_lanes OBJECT kernels/fused_lanes.cc)
  target_compile_options(simulator_${kind}_lanes PRIVATE ${${kind}})
  target_compile_definitions(simulator_${kind}_lanes PRIVATE
    BALLAST_LAUNCH_ROWS=LaunchRows_${kind} BALLAST_TRACED=$<STREQUAL:${kind},traced>)
endforeach()

# Every process preloads it, so it links no LibTorch. It has the driver's name, and so is also what
# a program gets that opens the driver.
add_library(simulator_runtime SHARED
  kernels/fused_uses.cc kernels/lanes.cc
  runtime/counts.cc runtime/cublas.cc runtime/devices.cc runtime/launches.cc runtime/machine.cc
  runtime/memory.cc runtime/memory_calls.cc runtime/nccl.cc runtime/stream_calls.cc
  runtime/streams.cc)
set_target_properties(simulator_runtime PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_link_libraries(simulator_runtime PRIVATE simulator_plain_lanes simulator_traced_lanes)
target_link_options(simulator_runtime PRIVATE LINKER:-Bsymbolic)

add_library(dry_host SHARED dry_host.cc)

add_library(operators SHARED
  operators/attention.cc operators/call.cc operators/costs.cc operators/dispatch.cc
  operators/values.cc)
target_link_libraries(operators PRIVATE simulator_runtime LibTorch::LibTorch)
target_compile_options(operators PRIVATE -O1)
target_precompile_headers(operators PRIVATE <ATen/ATen.h> <ATen/core/dispatch/Dispatcher.h>)

# Kernels with faults, built by nvcc for the H100 alone, and again for the host.
add_executable(planted-faults planted/bodies.cc planted/main.cc)
target_cuda_source(planted-faults planted/kernels.cu 90)
set_source_files_properties(planted/bodies.cc PROPERTIES COMPILE_OPTIONS "${traced}")
target_link_libraries(planted-faults PRIVATE simulator_runtime)

add_custom_target(simulator DEPENDS dry_host operators planted-faults)

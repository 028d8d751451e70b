add_library(ballast_fused STATIC cpu.cc)

# The same two files for each instruction set. cpu.cc chooses among them at run time.
function(add_instruction_set name)
  add_library(ballast_fused_${name} OBJECT cpu_matmul.cc cpu_rows.cc)
  target_compile_definitions(ballast_fused_${name} PRIVATE BALLAST_VECTORS=k${name})
  target_compile_options(ballast_fused_${name} PRIVATE -O3 -fopenmp-simd -fno-math-errno ${ARGN})
  target_link_libraries(ballast_fused PRIVATE ballast_fused_${name})
endfunction()

add_instruction_set(Baseline)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_instruction_set(Avx2 -march=x86-64-v3)
  add_instruction_set(Avx512 -march=x86-64-v4 -mprefer-vector-width=512)
endif()

if(BALLAST_CUDA)
  include(Nvcc)
  # Those that PyTorch's wheel has, as far as this nvcc knows them: CUDA 13 dropped the V100.
  execute_process(COMMAND ${BALLAST_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
  foreach(architecture 70 75 80 90 100 120)
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND architectures ${architecture})
    endif()
  endforeach()
  target_cuda_source(ballast_fused cuda_rows.cu ${architectures})
  target_link_libraries(ballast_fused INTERFACE LibTorch::LibTorch)
endif()

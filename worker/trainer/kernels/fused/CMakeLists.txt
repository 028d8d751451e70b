add_library(ballast_fused STATIC cpu.cc)

# The same two files for each instruction set. cpu.cc chooses among them at run time.
function(add_instruction_set name)
  add_library(ballast_fused_${name} OBJECT cpu_product.cc cpu_rows.cc)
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
  # One file, which needs no LibTorch. CMake's CUDA language would have nvcc link the programs too.
  find_program(BALLAST_NVCC nvcc REQUIRED)
  cmake_path(GET BALLAST_NVCC PARENT_PATH nvcc_folder)
  find_program(BALLAST_NVCC_HOST NAMES ${CMAKE_SYSTEM_PROCESSOR}-conda-linux-gnu-g++ g++ REQUIRED
    NAMES_PER_DIR HINTS ${nvcc_folder})
  add_custom_command(OUTPUT cuda_rows.o DEPENDS cuda_rows.cu DEPFILE cuda_rows.d VERBATIM
    COMMAND ${BALLAST_NVCC} -ccbin ${BALLAST_NVCC_HOST} -std=c++20 -O3 -Werror all-warnings
      -Xcompiler -fPIC -gencode arch=compute_75,code=sm_75 -gencode arch=compute_80,code=sm_80
      -gencode arch=compute_90,code=[sm_90,compute_90] -I${PROJECT_SOURCE_DIR} -MD -MF cuda_rows.d
      -c ${CMAKE_CURRENT_SOURCE_DIR}/cuda_rows.cu -o cuda_rows.o)
  target_sources(ballast_fused PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/cuda_rows.o)
  target_link_libraries(ballast_fused INTERFACE LibTorch::LibTorch)
endif()

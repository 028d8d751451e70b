# target_cuda_source(TARGET FILE ARCHITECTURE...) compiles a .cu file into TARGET: machine code for
# each architecture, and PTX for the last. CMake's CUDA language would have nvcc link programs too.
find_program(BALLAST_NVCC nvcc REQUIRED NO_DEFAULT_PATH PATHS ${BALLAST_CUDA}/bin)
find_program(BALLAST_NVCC_HOST NAMES ${CMAKE_SYSTEM_PROCESSOR}-conda-linux-gnu-g++ g++ REQUIRED
  NAMES_PER_DIR NO_CMAKE_PATH HINTS ${BALLAST_CUDA}/bin)

function(target_cuda_source target file)
  foreach(architecture IN LISTS ARGN)
    list(APPEND codes -gencode arch=compute_${architecture},code=sm_${architecture})
  endforeach()
  list(GET ARGN -1 last)
  cmake_path(GET file STEM stem)
  add_custom_command(OUTPUT ${stem}.o DEPENDS ${file} DEPFILE ${stem}.d VERBATIM
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${BALLAST_NVCC} -ccbin ${BALLAST_NVCC_HOST} -std=c++20
      -O3 -Werror all-warnings -Wno-deprecated-gpu-targets -Xcompiler -fPIC ${codes}
      -gencode arch=compute_${last},code=compute_${last} -I${PROJECT_SOURCE_DIR} -MD -MF ${stem}.d
      -c ${CMAKE_CURRENT_SOURCE_DIR}/${file} -o ${stem}.o)
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${stem}.o)
endfunction()

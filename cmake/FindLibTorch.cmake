# Defines LibTorch::LibTorch from a prefix on CMAKE_PREFIX_PATH that has include/ and lib/.
# LibTorch's own package file is not used: it insists on a CUDA compiler and on probing a GPU.
find_path(LibTorch_INCLUDE_DIR ATen/ATen.h REQUIRED)
add_library(LibTorch::LibTorch INTERFACE IMPORTED)
target_include_directories(LibTorch::LibTorch INTERFACE
  ${LibTorch_INCLUDE_DIR} ${LibTorch_INCLUDE_DIR}/torch/csrc/api/include)
target_compile_definitions(LibTorch::LibTorch INTERFACE USE_C10D_GLOO)

set(parts c10 torch_cpu)
if(BALLAST_CUDA)
  find_path(CUDA_INCLUDE_DIR cuda_runtime.h REQUIRED
    PATH_SUFFIXES ../targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include)
  target_include_directories(LibTorch::LibTorch INTERFACE ${CUDA_INCLUDE_DIR})
  target_compile_definitions(LibTorch::LibTorch INTERFACE USE_C10D_NCCL)
  list(APPEND parts c10_cuda torch_cuda cudart nccl)
endif()
foreach(part IN LISTS parts)
  find_library(LibTorch_${part} ${part} REQUIRED)
  target_link_libraries(LibTorch::LibTorch INTERFACE ${LibTorch_${part}})
endforeach()
set(LibTorch_FOUND TRUE)

# Defines LibTorch::LibTorch: for CPUs from a prefix on CMAKE_PREFIX_PATH that has include/ and lib/,
# and for CUDA from an installed PyTorch wheel. LibTorch's own package file is not used: it insists
# on a CUDA compiler and on probing a GPU.
set(LibTorch_WHEEL "" CACHE PATH "The site-packages folder whose PyTorch wheel to build against")

add_library(LibTorch::LibTorch INTERFACE IMPORTED)
target_compile_definitions(LibTorch::LibTorch INTERFACE USE_C10D_GLOO)
set(parts c10 torch_cpu)

if(BALLAST_CUDA)
  if(NOT EXISTS ${LibTorch_WHEEL}/torch/include/ATen/ATen.h)
    message(FATAL_ERROR "LibTorch_WHEEL: no PyTorch wheel is installed in '${LibTorch_WHEEL}'.")
  endif()
  # The wheel's headers must hide the prefix's LibTorch and fmt, but its old protobuf must not hide
  # the prefix's. So they are linked into a folder without that.
  set(LibTorch_INCLUDE_DIR ${PROJECT_BINARY_DIR}/wheel-include)
  file(GLOB headers ${LibTorch_WHEEL}/torch/include/*)
  list(FILTER headers EXCLUDE REGEX "/google$")
  file(MAKE_DIRECTORY ${LibTorch_INCLUDE_DIR})
  foreach(path IN LISTS headers)
    cmake_path(GET path FILENAME name)
    file(CREATE_LINK ${path} ${LibTorch_INCLUDE_DIR}/${name} SYMBOLIC)
  endforeach()
  # conda's compilers put their prefix first among system folders, so this cannot be one.
  set_target_properties(LibTorch::LibTorch PROPERTIES SYSTEM OFF)
  foreach(folder ATen c10 caffe2 fmt pybind11 torch)
    target_compile_options(LibTorch::LibTorch INTERFACE
      $<$<COMPILE_LANG_AND_ID:CXX,Clang>:--system-header-prefix=${folder}/>)
  endforeach()

  find_path(CUDA_INCLUDE_DIR cuda_runtime.h REQUIRED NO_DEFAULT_PATH PATHS ${BALLAST_CUDA}
    PATH_SUFFIXES targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include include)
  file(GLOB nvidia_headers ${LibTorch_WHEEL}/nvidia/*/include)
  add_library(LibTorch::CudaHeaders INTERFACE IMPORTED)
  target_include_directories(LibTorch::CudaHeaders INTERFACE ${CUDA_INCLUDE_DIR} ${nvidia_headers})
  target_link_libraries(LibTorch::LibTorch INTERFACE LibTorch::CudaHeaders)
  target_compile_definitions(LibTorch::LibTorch INTERFACE USE_C10D_NCCL)

  list(APPEND parts c10_cuda torch_cuda cudart)
  # NVIDIA's wheels have their libraries only under such names.
  set(cudart_files libcudart.so.12 libcudart.so.13)
  set(where NO_DEFAULT_PATH PATHS ${LibTorch_WHEEL}
    PATH_SUFFIXES torch/lib nvidia/cuda_runtime/lib nvidia/cu13/lib)
else()
  find_path(LibTorch_INCLUDE_DIR ATen/ATen.h REQUIRED)
endif()
target_include_directories(LibTorch::LibTorch INTERFACE
  ${LibTorch_INCLUDE_DIR} ${LibTorch_INCLUDE_DIR}/torch/csrc/api/include)

foreach(part IN LISTS parts)
  find_library(LibTorch_${part} NAMES ${part} ${${part}_files} REQUIRED ${where})
  target_link_libraries(LibTorch::LibTorch INTERFACE ${LibTorch_${part}})
endforeach()
find_library(LibTorch_python torch_python REQUIRED ${where} PATHS ${Python3_SITEARCH}/torch/lib)
add_library(LibTorch::Python INTERFACE IMPORTED)
target_link_libraries(LibTorch::Python INTERFACE ${LibTorch_python})
set(LibTorch_FOUND TRUE)

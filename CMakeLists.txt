cmake_minimum_required(VERSION 3.29)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS client/python/ballast/_version.py)
file(STRINGS client/python/ballast/_version.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(ballast VERSION ${version} LANGUAGES CXX)

set(BALLAST_CUDA "" CACHE PATH
  "The folder with bin/nvcc. Builds only ballast-trainer, against the wheel in LibTorch_WHEEL")
option(BUILD_TESTING "Also build the tests and benchmarks" ON)
set(BALLAST_SANITIZER "" CACHE STRING "address or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
# The trainer is also an extension of Python. One flag for all, so that headers are precompiled once.
add_compile_options(-fPIC -fvisibility-inlines-hidden -fno-semantic-interposition)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The programs find each other by lying side by side.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
# Otherwise the path is padded with an empty entry, which has the loader search the current folder.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# The arithmetic is LibTorch's; -O3 on our own code would only slow the build.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_options(-Wall -Wextra -Werror)
if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
  # Lets ccache reuse a precompiled header, even one made in a clone that has since been deleted.
  add_compile_options("SHELL:-Xclang -fno-pch-timestamp -Xclang -fmodules-embed-all-files")
endif()
if(BALLAST_SANITIZER)
  # Abseil and protobuf lay their classes out differently when they see a sanitizer, and their
  # libraries were built without one. So they must not see it.
  add_compile_options(-fsanitize=${BALLAST_SANITIZER} -O0 -gline-tables-only -fno-omit-frame-pointer
    "SHELL:-include ${PROJECT_SOURCE_DIR}/cmake/hide_sanitizer.h")
  add_link_options(-fsanitize=${BALLAST_SANITIZER})
  # Unoptimised, nearly all the time goes on headers, which files that are compiled together share.
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 12)
endif()
include_directories(${PROJECT_SOURCE_DIR})

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
# A later package asks for that too, so without it a second configure would change every command.
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(LibTorch REQUIRED)
if(NOT BALLAST_CUDA)
  find_package(gRPC CONFIG REQUIRED)
  find_package(CLI11 CONFIG REQUIRED)
endif()

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(worker/trainer)
add_subdirectory(worker/plan)
if(BALLAST_CUDA AND BUILD_TESTING)
  add_subdirectory(tests/simulator EXCLUDE_FROM_ALL)
elseif(NOT BALLAST_CUDA)
  add_subdirectory(worker/agent)
  add_subdirectory(worker/rescue)
  add_subdirectory(server)
  add_subdirectory(client/cli)
  if(BUILD_TESTING)
    add_subdirectory(tests)
    add_subdirectory(bench)
  endif()

  set(prepare_folder "'${PROJECT_SOURCE_DIR}/worker/prepare'")
  configure_file(cmake/ballast-prepare.in bin/ballast-prepare @ONLY)
  set(integrations_folder "'${PROJECT_SOURCE_DIR}/integrations'")
  configure_file(cmake/ballast-integration.in bin/ballast-integration @ONLY)
  add_custom_target(programs
    DEPENDS ballast ballast-server ballast-agent ballast-plan ballast-rescue ballast-trainer)
endif()
include(Install)

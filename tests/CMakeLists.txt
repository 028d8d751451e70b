find_package(GTest CONFIG REQUIRED)

# What can be tested without processes. tests/e2e drives the real programs.
add_executable(ballast-unit-tests
  common/job_file_test.cc common/spec_test.cc common/storage_test.cc
  server/cluster_test.cc server/database_test.cc server/decisions_test.cc
  server/history_test.cc server/scheduler_test.cc server/simulated_agent.cc server/simulation_test.cc
  server/states_test.cc server/watchers_test.cc
  worker/agent_test.cc worker/keeper_test.cc worker/logic_test.cc worker/peer_test.cc
  worker/readers_test.cc worker/shutdown_test.cc worker/step_rules_test.cc)
set_property(SOURCE worker/step_rules_test.cc
  PROPERTY COMPILE_DEFINITIONS BALLAST_STEP_RULES="${CMAKE_CURRENT_SOURCE_DIR}/step_rules.json")
target_link_libraries(ballast-unit-tests PRIVATE
  ballast_agent_logic ballast_job_file ballast_server_logic ballast_trainer_logic GTest::gmock_main)
target_compile_options(ballast-unit-tests PRIVATE -O0)
target_precompile_headers(ballast-unit-tests PRIVATE
  <gmock/gmock.h> <google/protobuf/text_format.h> <cmake/precompiled/services.h>)

# For LD_PRELOAD: faults of the machine that a test cannot otherwise bring about.
add_library(faults MODULE e2e/faults.cc)
set_target_properties(faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# The readers are compiled again, with coverage and sanitizers.
add_executable(ballast-fuzz EXCLUDE_FROM_ALL
  fuzz/readers_fuzzer.cc ../common/base/files.cc ../common/checkpoint/manifest.cc
  ../worker/trainer/data/token_file.cc ../worker/trainer/format/safetensors.cc)
target_link_libraries(ballast-fuzz PRIVATE ballast_common)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(ballast-fuzz PRIVATE -g -O1 ${sanitizers})
target_link_options(ballast-fuzz PRIVATE ${sanitizers})

file(GLOB families CONFIGURE_DEPENDS model/families/*.cc)
# Each has a Describe of its own.
set_source_files_properties(${families} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# What needs no LibTorch: quick to compile, to start and to test.
add_library(ballast_trainer_logic STATIC
  base/activity.cc
  checkpoint/reader.cc
  data/token_file.cc
  engine/stragglers.cc
  format/safetensors.cc
  ${families}
  model/bitsandbytes.cc model/builder.cc model/lora.cc model/model.cc model/rope.cc model/settings.cc
  model/template_tokens.cc model/weight_files.cc
  kernels/code_book.cc
  policy/divergence.cc policy/early_stopping.cc policy/replay.cc
  policy/saving.cc policy/scaler.cc
  memory/estimate.cc memory/ladder.cc memory/remedies.cc
  sharding/shard_layout.cc)
target_link_libraries(ballast_trainer_logic PUBLIC ballast_common)

target_precompile_headers(ballast_trainer_logic REUSE_FROM ballast_messages)

add_subdirectory(kernels/fused)

# What the kernels' tests share with the trainer.
add_library(ballast_kernels OBJECT
  kernels/attention.cc kernels/fused_kernels.cc kernels/kernels.cc kernels/libtorch_kernels.cc
  kernels/nf4_quantizer.cc kernels/quantizer.cc kernels/self_check.cc)
if(BALLAST_CUDA)
  target_sources(ballast_kernels PRIVATE device/cuda.cc device/cuda_copies.cc device/cuda_trial.cc)
else()
  target_sources(ballast_kernels PRIVATE device/no_cuda.cc)
endif()
target_link_libraries(ballast_kernels PUBLIC ballast_fused ballast_trainer_logic LibTorch::LibTorch)
# A plain file name would be made absolute, and no other clone could reuse the result.
target_precompile_headers(ballast_kernels PRIVATE
  <worker/trainer/base/torch.h> <cmake/precompiled/messages.h>)

# Linked twice: into a program, and into an extension of Python.
add_library(ballast_trainer OBJECT
  warm_parent.cc
  checkpoint/export.cc checkpoint/scattered.cc checkpoint/shards.cc checkpoint/snapshots.cc checkpoint/writer.cc
  data/micro_batch.cc
  device/cpu_allocator.cc device/device.cc device/transfers.cc device/wait_clock.cc
  engine/agent_link.cc engine/agreement.cc engine/block_inputs.cc engine/evaluator.cc
  engine/loop.cc engine/passes.cc engine/rank.cc engine/restore.cc engine/saver.cc engine/stepper.cc engine/verdict.cc
  model/initial_weights.cc model/layers.cc model/native_network.cc model/projection.cc
  optim/adamw.cc
  sharding/bucket.cc sharding/collectives.cc sharding/gloo_backend.cc sharding/rendezvous.cc)
set_source_files_properties(sharding/gloo_backend.cc PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_SOURCE_DIR}/sharding/gloo_declarations)

# A program of its own, without GoogleTest, because it also goes to GPU hosts.
add_executable(ballast-kernel-tests ${PROJECT_SOURCE_DIR}/tests/kernels/checks.cc
  ${PROJECT_SOURCE_DIR}/tests/kernels/attention_checks.cc
  ${PROJECT_SOURCE_DIR}/tests/kernels/kernel_checks.cc)

add_executable(ballast-trainer main.cc)
Python3_add_library(ballast_engine MODULE python/extension.cc)
set_target_properties(ballast_engine PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib DEFINE_SYMBOL "")
target_link_libraries(ballast_engine PRIVATE ballast_trainer LibTorch::Python)
target_link_libraries(ballast-trainer PRIVATE ballast_trainer)
add_dependencies(ballast-trainer ballast_engine)

foreach(target ballast_trainer ballast-trainer ballast_engine ballast-kernel-tests)
  target_link_libraries(${target} PRIVATE ballast_kernels)
  target_precompile_headers(${target} REUSE_FROM ballast_kernels)
endforeach()

set(python_folders "'${PROJECT_SOURCE_DIR}/worker/transformers:${PROJECT_BINARY_DIR}/lib'")
configure_file(${PROJECT_SOURCE_DIR}/cmake/ballast-transformers.in ${PROJECT_BINARY_DIR}/bin/ballast-transformers @ONLY)

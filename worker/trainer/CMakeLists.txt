# What needs no LibTorch: quick to compile, to start and to test.
add_library(ballast_trainer_logic STATIC
  activity.cc
  checkpoint/reader.cc
  data/batch_order.cc data/token_file.cc
  engine/divergence.cc engine/stragglers.cc
  format/safetensors.cc
  model/config.cc model/lora.cc model/model.cc model/rope.cc model/settings.cc model/weight_files.cc
  optim/code_book.cc optim/scaler.cc optim/schedule.cc
  plan/memory.cc
  sharding/shard_layout.cc)
target_link_libraries(ballast_trainer_logic PUBLIC ballast_common)

add_executable(ballast-plan plan/main.cc plan/planner.cc plan/resume_from.cc)
target_link_libraries(ballast-plan PRIVATE ballast_trainer_logic)

add_executable(ballast-trainer
  main.cc warm_parent.cc
  checkpoint/export.cc checkpoint/shards.cc checkpoint/snapshots.cc checkpoint/writer.cc
  data/micro_batch.cc
  device/cpu_allocator.cc device/device.cc device/wait_clock.cc
  device/$<IF:$<BOOL:${BALLAST_CUDA}>,cuda,no_cuda>.cc
  engine/agent_link.cc engine/loop.cc engine/passes.cc engine/rank.cc engine/restore.cc
  engine/saver.cc engine/stepper.cc engine/verdict.cc
  kernels/ops.cc
  model/initial_weights.cc model/network.cc
  optim/adamw.cc optim/quantizer.cc
  sharding/bucket.cc sharding/collectives.cc sharding/gloo_backend.cc)
target_link_libraries(ballast-trainer PRIVATE ballast_trainer_logic LibTorch::LibTorch)
target_precompile_headers(ballast-trainer PRIVATE torch.h)
set_source_files_properties(sharding/gloo_backend.cc PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_SOURCE_DIR}/sharding/gloo_declarations)

# Continued pre-training of Qwen3-8B on four 80 GB GPUs. Point data.train at your own text.
# `ballast check` sizes it without downloading the weights. With no hub at all, add:
#   --set model.path=examples/qwen3-8b --set data.tokenizer=bytes
resources:
  ranks: 4
  device: cuda
  memory_per_rank: 72GiB
model:
  path: Qwen/Qwen3-8B
data:
  train: ../docs/*.md
  sequence_length: 8192
training:
  steps: 2000
  batch_size: 32
  precision: bf16
  recompute_activations: true
optimizer:
  type: adamw_8bit
  learning_rate: 2e-5
  betas: [0.9, 0.95]
  weight_decay: 0.1
  schedule: warmup_stable_decay
  warmup_steps: 100
  decay_steps: 400
checkpoint:
  every: 30m

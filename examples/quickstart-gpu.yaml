# The quickstart on a GPU, over NCCL. To shard it over four, add: --set resources.ranks=4
resources:
  ranks: 1
  device: cuda
model:
  path: byte-llama
  init: random
data:
  train: [../README.md, ../docs/*.md]
  tokenizer: bytes
  sequence_length: 128
training:
  steps: 200
  batch_size: 16
  precision: fp16
optimizer:
  learning_rate: 5e-3
  schedule: cosine
  warmup_steps: 20
loss_scale:
  initial: 16777216  # Too high on purpose, to show an overflow being replayed.
checkpoint:
  every_steps: 50

# Fine-tunes all of distilgpt2 on Ballast's manual, on two CPU cores, and keeps the best step.
resources:
  ranks: 2
model:
  path: distilbert/distilgpt2
data:
  train: [../README.md, ../docs/*.md]
  validation_fraction: 0.05
  sequence_length: 128
training:
  steps: 30
  batch_size: 4
  precision: fp16
  evaluate_every: 10
optimizer:
  learning_rate: 2e-4
  schedule: linear
  warmup_steps: 3
checkpoint:
  keep: 1
  keep_best: 1

# Teaches a small chat model about Ballast, with LoRA, on two CPU cores.
# The conversations were written by a language model, for this example.
resources:
  ranks: 2
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data:
  train: data/ballast-chat.jsonl
training:
  epochs: 10
  batch_size: 8
optimizer:
  learning_rate: 1.5e-3
  schedule: cosine
  warmup_steps: 3

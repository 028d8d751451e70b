# A transformers Trainer script, with the callback. docs/scripts.md explains it.
command: [python, trainer.py]
checkpoint:
  every_steps: 50

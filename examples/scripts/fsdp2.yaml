# A script of your own, with the helper. docs/scripts.md explains it.
command: [python, fsdp2.py]
resources:
  ranks: 2
checkpoint:
  every_steps: 50

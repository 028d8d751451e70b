# What only some features need: hub data sets, trackers and GGUF. `./dev extras` installs it.
# The packages come from PyPI, on top of environment.yml's: conda-forge's `datasets` needs an Arrow
# that conflicts with our gRPC. Later builds of llama.cpp lack its converter.
# venv: datasets==5.2.* tensorboard==2.22.* mlflow==3.19.* wandb==0.32.* gguf==0.19.* sentencepiece
name: ballast-extras
channels: [conda-forge, nodefaults]
dependencies:
  - llama.cpp=8646=cpu*

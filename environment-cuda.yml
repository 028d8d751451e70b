# What the CUDA build of ballast-trainer needs. The other programs, Python and
# the tests come from environment.yml on every machine.
name: ballast-cuda
channels: [conda-forge, nodefaults]
dependencies:
  - libtorch=2.10.0=cuda130*
  - nccl=2.29
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-cudart-dev
  - libcublas-dev
  - libcusparse-dev
  - libcusolver-dev
  - libprotobuf
  - nlohmann_json=3.12
  - xxhash=0.8
  - gxx_linux-64=14
  - clangxx=22

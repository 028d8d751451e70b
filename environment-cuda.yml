# The compiler and headers for the CUDA build of ballast-trainer. LibTorch, NCCL and CUDA's
# libraries come from PyTorch's wheel, which `./dev` installs in this environment; the rest from
# environment.yml. CUDA 12 runs on every driver from 525 on, and on cards from the V100 on.
# wheel: torch==2.10.0
name: ballast-cuda
channels: [conda-forge, nodefaults]
dependencies:
  - cuda-version=12.8
  - cuda-nvcc
  - cuda-cudart-dev
  - gxx_linux-64=14
  - sysroot_linux-64=2.28

# As environment-cuda.yml, for the wheel that a bundle's host has.
# wheel: torch==2.11.0
name: ballast-bundle
channels: [conda-forge, nodefaults]
dependencies:
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-cudart-dev
  - gxx_linux-64=14
  - sysroot_linux-64=2.28

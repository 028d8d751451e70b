# Everything that building, running and testing on CPUs needs. `./dev` installs it.
name: ballast
channels: [conda-forge, nodefaults]
dependencies:
  # Libraries
  - libtorch=2.13.0=cpu_mkl*
  - libgrpc=1.83
  - libprotobuf=7.35
  - libabseil=20260526
  - prometheus-cpp=1.3
  - libsqlite=3
  - sqlitecpp=3.3
  - cli11=2.7
  - yaml-cpp=0.8
  - nlohmann_json=3.12
  - xxhash=0.8
  - cpp-httplib=0.43
  - aws-sdk-cpp=1.11
  - libgit2=1
  - openssl=3
  # For its plotly.min.js, which the server embeds.
  - plotly=6
  # Toolchain
  - gxx_linux-64=15
  # The oldest glibc that the programs run on: RHEL 8's.
  - sysroot_linux-64=2.28
  - clangxx=22
  - compiler-rt=22
  - cmake=4
  - ninja=1
  - ccache=4
  - mold=2
  # Data preparation
  - python=3.11
  - numpy=2
  - transformers=5.17
  - huggingface_hub=1.32
  - jinja2=3
  - polars=1
  # The Python client
  - grpcio=1.83
  - protobuf=7.35
  - pathspec
  - pip
  - setuptools
  # Tests and linters
  - pytorch=2.13.0
  - peft=0.18
  - accelerate=1
  - gtest=1.17
  - grpcurl=1.9
  - pytest=9
  - pytest-xdist=3
  - pyyaml=6
  - clang-tools=22
  - ruff=0.16
  - mypy=2.3
  - buf=1.66
  - types-protobuf

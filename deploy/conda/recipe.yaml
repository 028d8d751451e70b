# From the checkout's root: rattler-build build --recipe deploy/conda --channel conda-forge
# The tests hold the version and the pins below to the checkout's.
package:
  name: ballast
  version: 0.1.0

source:
  path: ../..

build:
  number: 0
  script:
    file: build.sh
    env:
      # With --no-build-id, a lasting folder here makes the next build quick.
      CCACHE_DIR: ${{ env.get("CCACHE_DIR", default=".ccache") }}

requirements:
  build:
    # GCC brings the C++ library. Clang compiles, several times faster with LibTorch's headers.
    - gxx_linux-64 15.*
    - sysroot_linux-64 2.28.*
    - clangxx 22.*
    - cmake 4.*
    - ninja 1.*
    - ccache 4.*
    - mold 2.*
  host:
    - libtorch 2.13.0.* cpu_mkl*
    - pytorch 2.13.0.* cpu_mkl*
    - libgrpc 1.83.*
    - libprotobuf 7.35.*
    - libabseil 20260526.*
    - prometheus-cpp 1.3.*
    - libsqlite 3.*
    - sqlitecpp 3.3.*
    - cli11 2.7.*
    - yaml-cpp 0.8.*
    - nlohmann_json 3.12.*
    - xxhash 0.8.*
    - cpp-httplib 0.43.*
    - plotly 6.*
    - aws-sdk-cpp 1.11.*
    - aws-crt-cpp
    - libgit2 1.*
    - openssl 3.*
    - zlib
    # For the Python package's build
    - python 3.11.*
    - protobuf 7.35.*
    - pip
    - setuptools
  run:
    - libtorch 2.13.0.* cpu_mkl*
    - pytorch 2.13.0.* cpu_mkl*
    # Data preparation
    - python 3.11.*
    - numpy 2.*
    - transformers 5.17.*
    - huggingface_hub 1.32.*
    - jinja2 3.*
    - polars 1.*
    # The Python client
    - grpcio 1.83.*
    - pathspec
    - protobuf 7.35.*

tests:
  - script:
      - ballast check "$PREFIX/share/ballast/examples/quickstart.yaml"
      - ballast-trainer --version
      - ballast check "$PREFIX/share/ballast/examples/quickstart.yaml" --set training.engine=transformers
      - test "$(ballast --version)" = "$(python -c 'import ballast; print(ballast.__version__)')"
      - python -c 'from ballast import Client'

about:
  summary: Trains models, and finishes the job whatever breaks on the way.

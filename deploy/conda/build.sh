#!/usr/bin/env bash
set -euo pipefail

# The flags that the environment sets are GCC's.
export CXXFLAGS="-isystem $PREFIX/include" LDFLAGS="-Wl,-rpath-link,$PREFIX/lib"
# Lets a second build, of freshly copied files, reuse the first one's work.
export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
export CCACHE_COMPILERCHECK=content

"$PYTHON" -m pip install --no-deps --no-build-isolation ./client/python
cmake -S . -B build/conda -G Ninja -DBUILD_TESTING=OFF \
  -DCMAKE_INSTALL_PREFIX="$PREFIX" -DCMAKE_PREFIX_PATH="$PREFIX" -DPython3_EXECUTABLE="$PYTHON" \
  -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_LINKER_TYPE=MOLD
cmake --build build/conda --target programs --parallel "$CPU_COUNT"
cmake --install build/conda --strip

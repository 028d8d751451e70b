"""Clones share one ccache, and any of them may be deleted."""

import os
import re
import shutil
import subprocess

from tests.e2e.service import ROOT

PROJECT = """
cmake_minimum_required(VERSION 3.29)
project(small CXX)
{options}
add_library(small OBJECT small.cc)
target_precompile_headers(small PRIVATE <cstdint>)
"""


def test_a_precompiled_header_outlives_the_clone_that_made_it(tmp_path):
    [options] = re.findall(r"add_compile_options\(.*pch.*", (ROOT / "CMakeLists.txt").read_text())
    headers = []
    for name in ("first", "second"):
        clone = tmp_path / name
        clone.mkdir()
        (clone / "CMakeLists.txt").write_text(PROJECT.format(options=options))
        (clone / "small.cc").write_text(f"std::int32_t {name};\n")
        env = os.environ | {"CCACHE_DIR": str(tmp_path / "ccache"), "CCACHE_BASEDIR": str(clone)}
        env |= {"CXX": "clang++", "CMAKE_CXX_COMPILER_LAUNCHER": "ccache"}
        for command in (["cmake", "-B", "build", "-G", "Ninja"], ["ninja", "-C", "build"]):
            subprocess.run(command, cwd=clone, env=env, check=True)
        headers += [path.read_bytes() for path in clone.rglob("*.pch")]
        shutil.rmtree(clone)
    first, second = headers
    assert first == second, "the second clone did not reuse the header"

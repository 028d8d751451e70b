"""The build backend: setuptools, in this folder, once the records have been generated.

The root's pyproject.toml names it too, so that a git URL needs no `#subdirectory`.
"""

import os
from pathlib import Path

from setuptools.build_meta import *  # noqa: F403

os.chdir(Path(__file__).parent)
# An unpacked source distribution has the records, and no .proto files.
if not Path("PKG-INFO").exists():
    from generate import generate

    generate()

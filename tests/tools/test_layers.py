"""The check of includes and imports fails where it should."""

import pytest

from tools import layers


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("source", "header", "allowed"),
    [
        ("server/job/a.cc", "server/store/b.h", True),
        ("server/job/a.cc", "common/base/b.h", True),
        ("server/store/a.cc", "server/job/b.h", False),
        ("server/scheduler/a.cc", "server/recovery/b.h", False),
        ("server/a.cc", "worker/agent/link/b.h", False),
        ("common/base/a.h", "common/job/b.h", False),
        ("server/unlisted/a.cc", "common/base/b.h", False),
    ],
)
def test_only_includes_that_point_down_pass(tmp_path, source, header, allowed):
    assert (layers.problems(tree(tmp_path, {source: f'#include "{header}"\n'})) == []) == allowed


def test_a_cycle_through_an_import_in_a_function_is_found(tmp_path):
    package = "worker/prepare/ballast_prepare"
    files = {f"{package}/a.py": "from .b import x", f"{package}/b.py": "def f(): from .a import y"}
    (problem,) = layers.problems(tree(tmp_path, files))
    assert "import cycle" in problem

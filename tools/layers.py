"""Checks that includes point down, and that no Python modules import each other in a cycle."""

import ast
import graphlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

# Top first. A folder may include those on later lines of its own stack and of the stacks that it
# rests on, and none on its own line.
_COMMON = [
    "common/export",
    "common/checkpoint common/data common/job_file common/remote",
    "common/storage",
    "common/job common/machine",
    "common/ipc common/rpc",
    "common/base",
]
_TRAINER = [
    "worker/trainer/python",
    "worker/trainer worker/plan",
    "worker/trainer/engine",
    "worker/trainer/memory worker/trainer/optim",
    "worker/trainer/checkpoint",
    "worker/trainer/sharding worker/trainer/model/families",
    "worker/trainer/model",
    "worker/trainer/data",
    "worker/trainer/policy",
    "worker/trainer/kernels",
    "worker/trainer/device",
    "worker/trainer/kernels/fused",
    "worker/trainer/format",
    "worker/trainer/base",
]
_AGENT = [
    "worker/agent",
    "worker/agent/trainer worker/agent/command worker/agent/export",
    "worker/agent/task",
    "worker/agent/staging",
    "worker/agent/snapshots",
    "worker/agent/keeper worker/agent/peer",
    "worker/agent/watch worker/agent/link",
]
_SERVER = [
    "server",
    "server/web",
    "server/api",
    "server/report",
    "server/core",
    "server/metrics",
    "server/cluster",
    "server/sweep",
    "server/job",
    "server/storage server/scheduler server/recovery",
    "server/store",
]
_STACKS = [stack + _COMMON for stack in (_TRAINER, _AGENT, _SERVER, ["worker/rescue client/cli"])]
_INCLUDE = re.compile(r'^#include "((?:common|server|worker|client)\S*)/[^/]*"', re.MULTILINE)


def _below(folder: str) -> set[str]:
    for stack in _STACKS:
        for depth, line in enumerate(stack):
            if folder in line.split():
                return set(" ".join(stack[depth + 1 :]).split())
    return set()


def upward_includes(root: Path, sources: Iterable[str]) -> Iterator[str]:
    for name in sources:
        folder = str(Path(name).parent)
        for included in _INCLUDE.findall((root / name).read_text()):
            if included != folder and included not in _below(folder):
                yield f"{name} includes {included}/, which tools/layers.py does not put below it."


def import_cycles(package: Path) -> Iterator[str]:
    """Among a package's own modules, counting imports inside functions too."""
    imports = {
        file.stem: [
            node.module.rpartition(".")[2]
            for node in ast.walk(ast.parse(file.read_bytes()))
            if isinstance(node, ast.ImportFrom)
            and node.module
            and (node.level == 1 or node.module.rpartition(".")[0].endswith(package.name))
        ]
        for file in package.glob("*.py")
    }
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as cycle:
        yield f"{package} has an import cycle: {' <- '.join(cycle.args[1])}"


def problems(root: Path) -> list[str]:
    sources = [
        str(file.relative_to(root))
        for top in ("client", "common", "server", "worker")
        for file in (root / top).rglob("*")
        if file.suffix in (".cc", ".cu", ".h")
    ]
    packages = (
        "worker/prepare/ballast_prepare",
        "worker/transformers/ballast_transformers",
        "client/python/ballast/train",
        "integrations/ballast_integrations",
    )
    cycles = [cycle for package in packages for cycle in import_cycles(root / package)]
    return [*upward_includes(root, sorted(sources)), *cycles]


if __name__ == "__main__":
    raise SystemExit("\n".join(problems(Path(__file__).resolve().parents[1])) or 0)

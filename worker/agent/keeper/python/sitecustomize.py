"""Run by every Python of a Ballast command as it starts. It acts only if Trainer is imported."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_FOLDER = os.path.dirname(__file__)  # noqa: PTH120 (pathlib would slow every start)


def _run(spec: ModuleSpec | None) -> dict[str, object]:
    if not (spec and spec.loader):
        return {}
    from importlib.util import module_from_spec

    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


class _TrainerFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, _: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "transformers.trainer" else None
        if not (spec and spec.loader):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            patch = _run(PathFinder.find_spec("trainer_resume", [_FOLDER])).get("patch")
            if callable(patch):
                patch(vars(module)["Trainer"])

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _TrainerFinder())
sys.path[:] = [folder for folder in sys.path if not folder.endswith(os.sep + ".python")]
# The one that this file stands in front of, if any.
_run(PathFinder.find_spec("sitecustomize"))

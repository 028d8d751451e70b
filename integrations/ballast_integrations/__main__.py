"""ballast-integration tensorboard | mlflow | wandb | webhook
ballast-integration gguf [FOLDER FILE TYPE NAME]
ballast-integration zip FOLDER FILE NAME

The first four read Deliveries and write Receipts, as proto/ballast/v1/report.proto has them.
"""

import json
import os
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

from . import gguf_export, trackers, webhook
from .errors import RefusalError
from .news import Json

# These libraries would otherwise tell their makers of each use.
_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


def _serve(deliver: Callable[[Json], str]) -> int:
    # Whatever a library prints goes to standard error.
    output = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    # Training comes first.
    os.nice(10)
    for line in sys.stdin.buffer:
        receipt: Json
        try:
            receipt = {"run": deliver(json.loads(line))}
        except RefusalError as error:
            receipt = {"error": str(error), "is_refused": True}
        except Exception as error:  # Each library has its own.
            receipt = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}."}
        print(json.dumps(receipt), file=output, flush=True)
    return 0


def _zip(folder: Path, file: str, name: str) -> None:
    # Not compressed: weights hardly shrink.
    with zipfile.ZipFile(file, "w") as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, name / path.relative_to(folder))


def main(words: list[str]) -> int:
    os.environ.update(_NO_TELEMETRY)
    match words:
        case ["webhook"]:
            return _serve(webhook.post)
        case [name] if name in trackers.KINDS:
            return _serve(trackers.Run(name).deliver)
        case ["gguf", *rest] if len(rest) in (0, 4):
            try:
                gguf_export.convert(*rest) if rest else gguf_export.find_converter()
            except RefusalError as error:
                print(f"--format gguf: {error}", file=sys.stderr)
                return 2
            return 0
        case ["zip", folder, file, name]:
            _zip(Path(folder), file, name)
            return 0
    print(__doc__, file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

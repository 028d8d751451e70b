"""Reads one PlanRequest on standard input and writes PlanReports on standard output."""

import json
import os
import sys
from typing import TextIO

from .errors import InvalidInputError, TransientError, one_line
from .plan import make_plan
from .reports import Reporter
from .sources import resolve_model


def serve(request: str, output: TextIO) -> int:
    """Returns the exit status: 0 with a plan, 2 for invalid input, 1 if a retry may pass."""
    reporter = Reporter(output)
    try:
        asked = json.loads(request)
        if asked.get("model_only"):
            reporter.send("model", resolve_model(asked["spec"]["model"], False, reporter))
        else:
            reporter.send("plan", make_plan(asked, reporter))
    except InvalidInputError as error:
        reporter.send("invalid", str(error))
        return 2
    except (TransientError, OSError) as error:
        print(f"Could not prepare the job: {one_line(error)}", file=sys.stderr)
        return 1
    return 0


def main() -> int:
    # Whatever a library prints, from Python or native code, goes to standard error.
    output = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    # transformers imports torch if it can, which costs seconds and hundreds of megabytes
    # that tokenizers have no use for. A None here makes a module look uninstalled.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    return serve(sys.stdin.buffer.readline().decode(), output)


if __name__ == "__main__":
    sys.exit(main())

"""ballast-transformers describe | ranks | export CHECKPOINT FOLDER PRECISION KIND"""

import gc
import importlib
import json
import os
import sys


def _describe() -> int:
    """Reads a PlanRequest on standard input, and writes a PlanReport on standard output."""
    # Whatever a library prints goes to standard error.
    output = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    from .describe import describe
    from .engine import RefusalError

    request = json.loads(sys.stdin.buffer.readline())
    try:
        module = describe(request["spec"], request["previous"]["model"])
        print(json.dumps({"model": {"module": module}}), file=output, flush=True)
    except RefusalError as refusal:
        print(json.dumps({"invalid": str(refusal)}), file=output, flush=True)
    return 0


def main() -> int:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # A model must not fetch kernels, or anything else, as it runs.
    os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}
    # The imports make many objects and no garbage, and looking for it takes a third of their time.
    gc.disable()
    # First, so that the C++ library which it was built with is the one that is loaded.
    import ballast_engine

    from .model import Model

    words = sys.argv[1:]
    if words == ["ranks"]:
        # What nearly every model imports, so that a restart need not.
        importlib.import_module("transformers.models.llama.modeling_llama")
    gc.freeze()
    gc.enable()
    if words == ["describe"]:
        return _describe()
    if words[:1] == ["export"] and len(words) == 5:
        return int(ballast_engine.export(words, Model))
    if words != ["ranks"]:
        print(__doc__, file=sys.stderr)
        return 2
    ballast_engine.serve_ranks(Model)
    return 0


if __name__ == "__main__":
    # Taking PyTorch apart would cost a second.
    os._exit(main())

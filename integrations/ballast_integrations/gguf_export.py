"""Turns an export into a GGUF file, with llama.cpp's own converter."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from .errors import RefusalError, require

_CONVERTER = "convert_hf_to_gguf.py"
_TYPES = {"fp32": "f32", "fp16": "f16", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
# Besides the end of the text, llama.cpp stops at the end of a turn and the end of a message.
_OTHER_STOPS = ("eot", "eom")


def find_converter() -> Path:
    folder = os.environ.get("BALLAST_LLAMA_CPP")
    found = Path(folder, _CONVERTER) if folder else Path(shutil.which(_CONVERTER) or "")
    if not found.is_file():
        raise RefusalError(
            f"it needs llama.cpp's {_CONVERTER}. Set BALLAST_LLAMA_CPP to the folder that has it, "
            "or in a checkout run `./dev extras`."
        )
    require("gguf")
    return found


def convert(folder: str, file: str, dtype: str, name: str) -> None:
    model = Path(folder)
    if not (model / "tokenizer.json").exists() and not (model / "tokenizer.model").exists():
        raise RefusalError("a GGUF file holds its tokenizer, and this job has no tokenizer files.")
    if dtype == "auto":
        dtype = json.loads((model / "config.json").read_bytes())["dtype"]
    _run(
        find_converter(),
        model,
        f"--outfile={file}",
        f"--outtype={_TYPES.get(dtype, dtype)}",
        f"--model-name={name}",
    )
    _add_stop_tokens(model, Path(file))


def _run(*words: object) -> None:
    result = subprocess.run(
        [sys.executable, "-P", *map(str, words)], capture_output=True, text=True, errors="replace"
    )
    if result.returncode != 0:
        last = result.stderr.strip().rpartition("\n")[2]
        raise RefusalError(f"llama.cpp's tools cannot convert this model. They say:\n{last}")


def _add_stop_tokens(model: Path, file: Path) -> None:
    """The converter takes only the tokenizer's own."""
    import gguf

    settings = model / "generation_config.json"
    listed = json.loads(settings.read_bytes()).get("eos_token_id") if settings.exists() else None
    wanted = listed if isinstance(listed, list) else [] if listed is None else [listed]
    if not wanted:
        return
    fields = gguf.GGUFReader(file).fields
    known = {
        kind: field.contents()
        for kind in ("eos", *_OTHER_STOPS)
        if (field := fields.get(f"tokenizer.ggml.{kind}_token_id"))
    }
    missing = [token for token in wanted if token not in known.values()]
    free = [kind for kind in ("eos", *_OTHER_STOPS) if kind not in known]
    flags = [
        word
        for kind, token in zip(free, missing, strict=False)
        for word in ("--special-token-by-id", kind, token)
    ]
    if flags:
        before = file.rename(file.with_suffix(".before"))
        _run("-m", "gguf.scripts.gguf_new_metadata", before, file, *flags)
        before.unlink()

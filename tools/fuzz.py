"""Runs libFuzzer on one reader: ./dev build ballast-fuzz && ./dev exec python tools/fuzz.py NAME"""

import argparse
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

# One valid input each, in the shape that tests/fuzz/readers_fuzzer.cc gives its reader.
SEEDS = {
    "safetensors": b'{"__metadata__":{"format":"pt"},'
    b'"a":{"dtype":"F32","shape":[2,1],"data_offsets":[0,8]},'
    b'"b":{"dtype":"BF16","shape":[],"data_offsets":[8,10]}}' + bytes(10),
    "manifest": b'"format_version":1,"state":{"step":3,"rows_seen":"24","scaler":{"scale":8}},'
    b'"files":[{"path":"a","bytes":"9","checksum":"xxh3:1"}],"spec":{"data":{"columns":{"a":"b"}}},'
    b'"create_time":"2020-01-01T00:00:00Z"}',
    "tokens": struct.pack("<6q8i", 0, 3, 2, 1, 3, 1, 5, 6, 7, 8, 5, 6, 7, -100),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=SEEDS)
    parser.add_argument("--seconds", type=int, default=600)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        corpus = Path(folder, "corpus")
        corpus.mkdir()
        (corpus / "seed").write_bytes(SEEDS[arguments.reader])
        command = [
            "ballast-fuzz",
            f"-max_total_time={arguments.seconds}",
            f"-artifact_prefix={Path.cwd()}/",
            str(corpus),
        ]
        # Protobuf's own library is not instrumented, so its containers would be misjudged.
        environment = os.environ | {
            "BALLAST_FUZZ": arguments.reader,
            "ASAN_OPTIONS": "detect_container_overflow=0",
        }
        return subprocess.run(command, cwd=folder, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())

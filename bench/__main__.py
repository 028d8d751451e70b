"""Runs the usual benchmarks, or the one named, with the arguments after it."""

import pkgutil
import subprocess
import sys
from pathlib import Path

_BY_NAME_ONLY = ("gpu", "memory", "models", "quantized")


def main() -> int:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    names = [module.name for module in modules if not module.name.startswith("_")]
    chosen = sys.argv[1:2] or [name for name in names if name not in _BY_NAME_ONLY]
    if chosen[0] not in names:
        print(
            f"There is no benchmark {chosen[0]}. Choose from {', '.join(names)}.", file=sys.stderr
        )
        return 2
    commands = ([sys.executable, "-m", f"bench.{name}", *sys.argv[2:]] for name in chosen)
    return max(subprocess.run(command).returncode for command in commands)


if __name__ == "__main__":
    sys.exit(main())

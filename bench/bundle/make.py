"""Packs Ballast for a GPU host that has only a PyTorch wheel. docs/performance.md describes it."""

import argparse
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_LIMIT_BYTES = 60 << 20
_WHEEL_LIBRARY_FOLDERS = ["torch/lib", "nvidia/cu13/lib"]
_TRAINER_PROGRAMS = ["ballast-trainer", "ballast-kernel-tests"]
_GLIBC = re.compile(r"(ld-linux-x86-64|lib(c|m|dl|rt|pthread|resolv|util))\.so\.\d+")
# For Python packages: those that PyTorch's wheel implies.
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 29))]


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _carry_libraries(file: Path, prefix: Path, to: Path, on_host: set[str]) -> None:
    """Copies what it needs from the environment. Those libraries look for theirs beside them."""
    dynamic = _output("x86_64-conda-linux-gnu-readelf", "--dynamic", file)
    for needed in re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic):
        name = Path(needed).name
        if name != needed:
            # A library with no soname, as SQLite's, is linked by its path on this machine.
            path = f"{needed}\0".encode()
            file.write_bytes(file.read_bytes().replace(path, name.encode().ljust(len(path), b"\0")))
        if name in on_host or _GLIBC.fullmatch(name) or (to / name).exists():
            continue
        _output(
            "x86_64-conda-linux-gnu-strip", "--strip-debug", "-o", to / name, prefix / "lib" / name
        )
        _carry_libraries(to / name, prefix, to, on_host)


def _make_relocatable(files: list[Path], prefix: Path, to: Path, on_host: set[str]) -> None:
    to.mkdir(parents=True)
    for file in files:
        _carry_libraries(file, prefix, to, on_host)
        rpath = f"$ORIGIN/{os.path.relpath(to, file.parent)}"
        _output("cmake", f"-DFILE={file}", f"-DRPATH={rpath}", "-P", _HERE / "set_rpath.cmake")


def _add_programs(bundle: Path, options: argparse.Namespace) -> None:
    _output("cmake", "--install", options.build / "cpu", "--prefix", bundle)
    bin_folder = bundle / "bin"
    for name in "ballast-prepare", "ballast-transformers":
        shutil.copy(_HERE / name, bin_folder)
    for name in _TRAINER_PROGRAMS:
        shutil.copy(options.build / "bundle/bin" / name, bin_folder)
    extension = bundle / "libexec/ballast/ballast_engine.so"
    shutil.copy(options.build / "bundle/lib" / extension.name, extension)
    compiled = [path for path in bin_folder.iterdir() if path.read_bytes().startswith(b"\x7fELF")]
    in_wheel = {
        path.name for name in _WHEEL_LIBRARY_FOLDERS for path in (options.wheel / name).iterdir()
    }
    _make_relocatable([*compiled, extension], Path(sys.prefix), bundle / "lib/programs", in_wheel)


def _add_python(bundle: Path, python: str) -> None:
    """The benchmarks, and what they and data preparation import beyond the wheel."""
    ignored = shutil.ignore_patterns("__pycache__", "bundle", "load", "CMakeLists.txt")
    shutil.copytree(_HERE.parent, bundle / "share/ballast/bench", ignore=ignored)
    _output(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"),
        *("--root-user-action=ignore", "--no-warn-conflicts", "--only-binary=:all:"),
        f"--target={bundle / 'python'}",
        f"--python-version={python}",
        *(f"--platform={platform}" for platform in _PLATFORMS),
        *(f"{name}=={version(name)}" for name in ("transformers", "huggingface_hub", "numpy")),
    )
    shutil.rmtree(bundle / "python/bin")  # Its scripts name this machine's interpreter.


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def _python_version(text: str) -> str:
    if not re.fullmatch(r"3\.1[1-4]", text):
        raise argparse.ArgumentTypeError("expected one of 3.11 to 3.14")
    return text


def main() -> int:
    parser = argparse.ArgumentParser("./dev bundle", description=__doc__)
    parser.add_argument(
        "--python",
        type=_python_version,
        default="3.12",
        metavar="3.N",
        help="the host's (default: 3.12)",
    )
    # Without these, which `dev` gives once it has built, only the user's options are checked.
    for flag in "--build", "--wheel":
        parser.add_argument(flag, type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.build:
        print(options.python)
        return 0

    archive = options.build / "ballast-bundle.tar.xz"
    with tempfile.TemporaryDirectory(dir=options.build) as folder:
        bundle, packed = Path(folder) / "ballast-bundle", Path(folder) / archive.name
        _add_programs(bundle, options)
        _add_python(bundle, options.python)
        shutil.copy(_HERE / "run.py", bundle / "run")
        made_for = {
            "python": options.python,
            "torch": runpy.run_path(str(options.wheel / "torch/version.py"))["__version__"],
            "wheel_library_folders": _WHEEL_LIBRARY_FOLDERS,
        }
        (bundle / "bundle.json").write_text(json.dumps(made_for, indent=2) + "\n")
        with tarfile.open(packed, "w:xz", preset=7) as tar:
            tar.add(bundle, bundle.name, filter=_without_owner)
        size = packed.stat().st_size
        if size > _LIMIT_BYTES:
            sys.exit(f"The bundle came to {size / 2**20:.1f} MiB, over {_LIMIT_BYTES >> 20} MiB.")
        packed.replace(archive)
    print(f"{archive}: {size / 2**20:.1f} MiB, for Python {options.python}")
    return 0


if __name__ == "__main__":
    sys.exit(main())

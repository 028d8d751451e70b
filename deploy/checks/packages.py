"""Installs the committed HEAD in each way that docs/install.md gives, and uses each install with
the checkout gone. Run it as: ./dev exec python -m deploy.checks.packages FOLDER [WAY...]

It downloads from conda-forge and PyPI, and compiles. Give the same FOLDER again to reuse that work.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ballast import __version__
from tests.e2e.service import ROOT

PROGRAMS = [
    "",
    "-server",
    "-agent",
    "-integration",
    "-trainer",
    "-plan",
    "-prepare",
    "-rescue",
    "-transformers",
]
# The oldest that client/python/pyproject.toml allows, and the newest.
DEPENDENCIES = {"oldest": ["grpcio==1.60", "pathspec==0.12", "protobuf==4.25"], "newest": []}
SUBMIT = """
import pathlib, sys, ballast
client = ballast.Client()
job = client.wait(client.submit(sys.argv[1], overrides={"training.steps": 30}).id)
steps = client.steps(job.id)
assert len(steps) == 30 and steps[-1].loss < steps[0].loss, steps
assert client.checkpoints(job.id)[-1].step == 30
assert job in client.jobs(state="succeeded", since=job.create_time)
script = client.submit({"command": [sys.executable, "-c", "open('ran', 'w').write('yes')"]})
client.wait(script.id)
assert pathlib.Path("ran").read_text() == "yes"
pathlib.Path("ran").unlink()
print(ballast.__file__, job.state, steps[-1].loss)
"""


def run(*command, **options):
    print("+", *command, flush=True)
    return subprocess.run(list(map(str, command)), check=True, text=True, **options).stdout


def fresh(folder):
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def create(prefix, *words):
    run("micromamba", "create", "--yes", "--quiet", "--prefix", prefix, *words, "-c", "conda-forge")


def install_with_conda(clone, folder):
    builder = folder / "rattler-build"
    if not builder.exists():
        create(builder, "rattler-build")
    channel = fresh(folder / "output")
    run(
        *(builder / "bin/rattler-build", "build", "--recipe", "deploy/conda"),
        *("--channel", "conda-forge", "--output-dir", channel, "--no-build-id"),
        cwd=clone,
        env=os.environ | {"CCACHE_DIR": str(folder / "ccache")},
    )
    fresh(channel / "bld")
    create(fresh(folder / "conda"), "ballast", "-c", channel.as_uri())
    return folder / "conda"


def install_with_cmake(clone, folder):
    run(clone / "dev", "install", fresh(folder / "before-the-move"))
    return (folder / "before-the-move").rename(fresh(folder / "moved prefix"))


def install_with_pip(url, venv, pins):
    run(sys.executable, "-m", "venv", fresh(venv))
    run(venv / "bin/pip", "install", "--quiet", f"git+{url}", *pins)
    return venv / "bin/python"


def use(prefix, pythons, home):
    """As someone who has nothing of the checkout, nor of its environment, on any path."""
    home.mkdir()
    user = {"cwd": home, "env": {"HOME": str(home), "PATH": f"{prefix}/bin:/usr/bin:/bin"}}
    for suffix in PROGRAMS:
        said = run(f"ballast{suffix}", "--version", stdout=subprocess.PIPE, **user)
        assert said == f"{__version__}\n", said
    quickstart = prefix / "share/ballast/examples/quickstart.yaml"
    try:
        run("ballast", "run", quickstart, **user)
        engine = ("--set=training.engine=transformers", "--set=training.steps=5")
        run("ballast", "run", quickstart, *engine, **user)
        for python in pythons:
            run(python, "-c", SUBMIT, quickstart, **user)
    finally:
        run("ballast", "down", **user)


def main():
    installers = {"conda": install_with_conda, "cmake": install_with_cmake}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("ways", nargs="*", help="conda or cmake; by default both")
    arguments = parser.parse_args()
    if unknown := set(arguments.ways) - set(installers):
        parser.error(f"{unknown.pop()} is not conda or cmake")
    folder = arguments.folder.resolve() / "ballast-packages"
    del os.environ["PYTHONPATH"]

    clone = fresh(folder / "clone")
    run("git", "clone", "--quiet", ROOT.as_uri(), clone)
    prefixes = {way: installers[way](clone, folder) for way in arguments.ways or installers}
    pythons = [
        install_with_pip(clone.as_uri(), folder / name, pins) for name, pins in DEPENDENCIES.items()
    ]
    shutil.rmtree(clone)

    for way, prefix in prefixes.items():
        own = [prefix / "bin/python"] if way == "conda" else []
        use(prefix, own + pythons, fresh(folder / f"home-{way}"))
    print("Passed.")


if __name__ == "__main__":
    main()

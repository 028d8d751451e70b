"""What can be checked of the packages with no download and no compiler.

deploy/checks/packages.py does the rest.
"""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile

import pytest
import yaml

from ballast import __version__
from deploy.checks.packages import DEPENDENCIES
from tests.e2e.service import ROOT, Ballast

BIN = ROOT / "build/cpu/bin"


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def without(*names):
    return {name: value for name, value in os.environ.items() if name not in names}


def test_an_install_that_was_moved_names_no_checkout_and_trains(tmp_path):
    build = BIN.resolve().parent
    run("cmake", "--install", build, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved prefix")
    for program in (prefix / "bin").iterdir():
        assert run(program, "--version") == f"{__version__}\n"
        assert bytes(build.parents[1]) + b"/" not in program.read_bytes(), program

    service = Ballast(tmp_path)
    service.env = without("PYTHONPATH", "BALLAST_SERVER", "BALLAST_TRAINER")
    service.env |= {"PATH": f"{prefix}/bin:/usr/bin:/bin", "BALLAST_HOME": str(service.home)}
    try:
        quickstart = prefix / "share/ballast/examples/quickstart.yaml"
        assert "SUCCEEDED" in service.up()("run", quickstart, "--set=training.steps=2").stdout
    finally:
        service.close()
    for shell, path in {
        "bash": "bash-completion/completions/ballast",
        "zsh": "zsh/site-functions/_ballast",
        "fish": "fish/vendor_completions.d/ballast.fish",
    }.items():
        assert (prefix / "share" / path).read_text() == service("completion", shell).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Unpacked. It is built from a source distribution, of a checkout whose Step has grown."""
    folder = tmp_path_factory.mktemp("wheel")
    checkout = folder / "checkout"
    ignore = shutil.ignore_patterns("records.py", "build", "*.egg-info")
    for name in ("proto", "client/python"):
        shutil.copytree(ROOT / name, checkout / name, ignore=ignore)
    records = checkout / "proto/ballast/v1/records.proto"
    grown = "message Step {\n  optional double novelty = 999;"
    records.write_text(records.read_text().replace("message Step {", grown))

    def build(kind, source):
        code = f"import backend; backend.build_{kind}({str(folder)!r})"
        run(sys.executable, "-c", code, cwd=source, env=without("PYTHONPATH"))

    build("sdist", checkout / "client/python")
    shutil.rmtree(checkout)
    with tarfile.open(folder / f"ballast-{__version__}.tar.gz") as sdist:
        sdist.extractall(folder, filter="data")
    build("wheel", folder / f"ballast-{__version__}")
    with zipfile.ZipFile(folder / f"ballast-{__version__}-py3-none-any.whl") as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_is_whole_and_follows_the_protos(wheel):
    def files(package):
        return {path.relative_to(package) for path in package.rglob("*.py")}

    assert files(wheel / "ballast") == files(ROOT / "client/python/ballast")
    assert (wheel / "ballast/py.typed").exists()
    code = """
import sys
from ballast import Client, _messages, records
print(_messages.to_record(_messages.message_class("Step")(novelty=0.5)).novelty)
print(records.Step.__annotations__["novelty"], "torch" in sys.modules)
"""
    output = run(sys.executable, "-c", code, cwd=wheel, env=without("PYTHONPATH"))
    assert output == "0.5\nfloat | None False\n"


def test_the_package_imports_with_the_standard_library_alone(wheel):
    assert run(sys.executable, "-ESm", "ballast", "--version", cwd=wheel) == f"{__version__}\n"


def test_the_recipe_has_the_checkouts_version_and_pins():
    recipe = yaml.safe_load((ROOT / "deploy/conda/recipe.yaml").read_text())
    assert recipe["package"]["version"] == __version__
    wanted = {
        line.replace(".*", "").replace(" ", "=")
        for lines in recipe["requirements"].values()
        for line in lines
    }
    needed = (ROOT / "environment.yml").read_text().partition("# Tests and linters")[0]
    pins = set(yaml.safe_load(needed)["dependencies"])
    assert pins - wanted == {"compiler-rt=22"}  # For the sanitizers.


def test_the_pip_settings_agree():
    root, package = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())
        for folder in (".", "client/python")
    )
    assert root["build-system"] == package["build-system"] | {"backend-path": ["client/python"]}
    floors = [line.replace(">=", "==") for line in package["project"]["dependencies"]]
    assert floors == DEPENDENCIES["oldest"]


def test_the_image_gets_every_folder_that_cmake_reads():
    folders = re.findall(r"add_subdirectory\((\w+)", (ROOT / "CMakeLists.txt").read_text())
    assert {f"!{name}" for name in folders} <= set((ROOT / ".dockerignore").read_text().split())

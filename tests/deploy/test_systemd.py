"""The systemd units: checked by systemd, and their commands run as docs/operations.md sets out."""

import contextlib
import re
import shlex
import shutil
import subprocess

import pytest

from tests.e2e.service import PATIENCE, ROOT, Ballast, until
from tests.e2e.test_monitoring import scraping

UNITS = ROOT / "deploy/systemd"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_has_no_complaint_about_the_units(tmp_path):
    for unit in UNITS.iterdir():
        (tmp_path / unit.name).write_text(
            unit.read_text().replace("/opt/ballast/current", str(ROOT))
        )
    command = ["systemd-analyze", "verify", *tmp_path.iterdir()]
    result = subprocess.run(command, capture_output=True, text=True)
    # An unknown key is only a warning, and the machine's own units may earn some.
    assert (result.returncode, "ballast" in result.stderr) == (0, False), result.stderr


@contextlib.contextmanager
def running(program, root, **variables):
    """Runs a unit's command on loopback, with its files under `root`, and ends it by SIGTERM."""
    text = (UNITS / f"{program}.service").read_text().replace("\\\n", "")
    line = re.search(r"ExecStart=/opt/ballast/current/dev exec (.*)", text)[1]
    variables |= {
        name: f"{root}{path}" for name, path in re.findall(r"Environment=(BALLAST_\w+)=(.*)", text)
    }
    line = re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", line).replace(" /", f" {root}/")
    line = re.sub(r"\$\{?(\w+)\}?", lambda match: variables.get(match[1], ""), line)
    log = root / f"{program}.log"
    with log.open("w") as output:
        process = subprocess.Popen(shlex.split(line), stderr=output)
    try:
        until(lambda: process.poll() is not None or "127.0.0.1:" in log.read_text(), program)
        assert process.poll() is None, log.read_text()
        yield log.read_text()
        process.terminate()
        assert process.wait(PATIENCE) == 0
    finally:
        process.kill()
        process.wait()


def test_the_units_commands_train_a_job_and_are_scraped_over_tls(tmp_path):
    etc, state = tmp_path / "etc/ballast", tmp_path / "var/lib/ballast"
    state.mkdir(parents=True)
    certify = [ROOT / "deploy/make-certificate", etc / "tls", "localhost", "127.0.0.1"]
    subprocess.run(certify, check=True)
    shutil.copy(etc / "tls/ca.pem", etc)
    subprocess.run(certify, check=True)  # Clients must trust a renewed one.

    with running("ballast-server", tmp_path) as log:
        grpc, http = re.findall(r"127\.0\.0\.1:\d+", log)[:2]
        ballast = Ballast(tmp_path)
        ballast.env |= {
            "BALLAST_SERVER": grpc,
            "BALLAST_CA_FILE": str(etc / "ca.pem"),
            "BALLAST_TOKEN": (state / "token").read_text().strip(),
        }
        for user, role in [("agent", "agent"), ("prometheus", "reader")]:
            token = ballast("token", "create", "--user", user, "--role", role).stdout
            (etc / f"{user}.token").write_text(token)
        with (
            scraping(etc, "prometheus-tls.yml", http) as prometheus,
            running("ballast-agent", tmp_path, BALLAST_SERVER=grpc),
        ):
            ballast("run", ROOT / "examples/quickstart.yaml", "--set=training.steps=20")
            prometheus.wait_for("ballast_job_step == 20")

"""Secrets stay with their owner, and a command gets its own user's environment."""

import json
import os
import socket
import stat
import subprocess
import sys

import pytest

from ballast import Client
from tests.e2e.service import ROOT, listening_port, until

DUMP = 'tell("env", json.dumps(dict(os.environ)))'


def mode(path):
    return stat.S_IMODE(path.stat().st_mode) & 0o777


def test_the_home_its_database_backups_and_jobs_are_private(alone, text_spec):
    alone.home.mkdir(mode=0o755)
    job = alone.up().train(text_spec(training={"steps": 1}))
    alone("backup", alone.folder / "backup")
    files = [*alone.home.glob("ballast.db*"), alone.folder / "backup"]
    assert len(files) == 5
    assert set(map(mode, files)) == {0o600}
    folders = [alone.home, alone.home / "jobs" / job.id, alone.home / "jobs/cache"]
    assert set(map(mode, folders)) == {0o700}


def test_a_storage_folder_with_the_set_group_id_bit_shares_jobs_with_that_group(team, scripts):
    team.storage.mkdir()
    team.storage.chmod(0o2750)
    job = team.serve().join("a", flags=["--allow-commands"]).train(scripts(""))
    assert (mode(team.storage / job.id), mode(team.home / "ballast.db")) == (0o750, 0o600)


def test_the_ranks_store_serves_nobody_without_the_attempts_secret(ballast, text_spec):
    job = ballast.submit(text_spec(training={"steps": 10**6}))
    port = listening_port(job.attempt(1, step=1).pids[0], descriptor=4)
    with socket.create_connection(("127.0.0.1", port)) as stranger:
        stranger.sendall(b'{"value": "Z3Vlc3M="}\n{"kind": "GET", "key": "proof/0"}\n')
        assert stranger.recv(100) == b""
    job.attempt(1, step=job.show()["step"] + 2)
    ballast("cancel", job.id)


@pytest.mark.parametrize("client", ["cli", "python"])
def test_a_command_has_its_submitters_environment_not_the_services(
    alone, scripts, monkeypatch, client
):
    alone.env |= {"FIRST_CALLERS": "1", "HF_TOKEN": "first"}
    alone.up()
    del alone.env["FIRST_CALLERS"]
    alone.env["HF_TOKEN"] = "hf_submitters"
    file = alone.write(scripts(DUMP))
    if client == "cli":
        job = alone.job_in(alone("submit", file).stdout)
    else:
        for name in ("HF_TOKEN", "BALLAST_HOME"):
            monkeypatch.setenv(name, alone.env[name])
        with Client() as service:
            job = alone.job_in(service.submit(file).id)
    seen = json.loads(scripts.heard("env"))
    assert (seen["HF_TOKEN"], "FIRST_CALLERS" in seen) == ("hf_submitters", False)
    assert "hf_submitters" not in json.dumps(job.wait().show())


def test_a_paused_command_keeps_its_environment_and_a_failed_one_takes_the_new(ballast, scripts):
    code = 'tell(f"token{ATTEMPT}", os.environ["HF_TOKEN"]); ATTEMPT > 1 or forever(); sys.exit(1)'
    file = ballast.write(scripts(code, recovery={"max_restarts": 0}))
    job = ballast.job_in(ballast("submit", file, env={"HF_TOKEN": "a"}).stdout)
    scripts.heard("token1")
    ballast("pause", job.id)
    for token in "bc":
        ballast("resume", job.id, env={"HF_TOKEN": token})
        job.wait("FAILED")
    assert [scripts.heard(f"token{attempt}") for attempt in (1, 2, 3)] == ["a", "a", "c"]


def test_a_command_submitted_through_dev_runs_its_users_own_python(ballast, scripts):
    (own := scripts.folder / "bin").mkdir()
    (own / "python").symlink_to(sys.executable)
    spec = scripts(DUMP + '; tell("python", sys.executable)')
    spec["command"][0] = "python"
    shell = {name: ballast.env[name] for name in ("HOME", "BALLAST_HOME")}
    shell |= {
        "PATH": f"{own}:/usr/bin:/bin",
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", ""),
    }
    command = [ROOT / "dev", "exec", "ballast", "submit", ballast.write(spec)]
    job = ballast.job_in(subprocess.check_output(command, env=shell, text=True))
    assert scripts.heard("python") == str(own / "python")
    seen = json.loads(scripts.heard("env"))
    assert not [name for name in seen if name == "PYTHONNOUSERSITE" or "CCACHE" in name]
    until(lambda: job.show()["state"] == "SUCCEEDED", "its end")


def test_a_users_own_sitecustomize_still_runs(ballast, scripts):
    (scripts.folder / "sitecustomize.py").write_text("open('customized', 'w')")
    ballast.train(
        scripts("", command=[sys.executable, "-c", ""], env={"PYTHONPATH": scripts.folder})
    )
    assert (scripts.folder / "customized").exists()


def test_a_submitter_who_may_run_no_command_cannot_redirect_the_agents_hub(
    team, text_spec, monkeypatch
):
    team.env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(team.folder / "empty")}
    team.serve().join("n")
    with (
        socket.create_server(("127.0.0.1", 0)) as theirs,
        Client(team.env["BALLAST_SERVER"], token=team.env["BALLAST_TOKEN"]) as service,
    ):
        endpoint = f"HF_ENDPOINT=http://127.0.0.1:{theirs.getsockname()[1]}".encode()
        variables = {"variables": [endpoint, b"HF_HUB_OFFLINE=0"]}
        monkeypatch.setattr(service, "_environment", lambda: variables)
        spec = text_spec(model={"path": "org/model"}, recovery={"max_restarts": 0})
        team.job_in(service.submit(team.write(spec)).id).wait("FAILED")
        theirs.setblocking(False)
        with pytest.raises(BlockingIOError):
            theirs.accept()

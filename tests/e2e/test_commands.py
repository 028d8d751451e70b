"""What a command is given, who is blamed when it fails, and who may run one."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.e2e.commands import log_of
from tests.e2e.service import until

pytestmark = pytest.mark.service

DUMP = 'tell(f"env{ATTEMPT}{RANK}", json.dumps(dict(os.environ)))\n'


def test_ranks_on_several_nodes_know_their_places_and_nothing_of_the_token(team, scripts):
    team.agent_flags = ["--allow-commands"]
    team.env["HF_HOME"] = "/models"
    team.serve().join("a", 2).join("b", 1)
    team.train(scripts(DUMP, ranks=3, env={"RATE": "1e-4"}, resources={"threads_per_rank": 3}))
    envs = [json.loads(scripts.heard(f"env1{rank}")) for rank in range(3)]
    for name, values in {
        "RANK": "012",
        "LOCAL_RANK": "010",
        "GROUP_RANK": "001",
        "WORLD_SIZE": "333",
        "LOCAL_WORLD_SIZE": "221",
        "GROUP_WORLD_SIZE": "222",
        "OMP_NUM_THREADS": "333",
        "CUDA_VISIBLE_DEVICES": [""] * 3,
        "MASTER_ADDR": ["127.0.0.1"] * 3,
        "MASTER_PORT": [str(int(envs[0]["MASTER_PORT"]))] * 3,
        "RATE": ["1e-4"] * 3,
        "HF_HOME": ["/models"] * 3,
    }.items():
        assert [env[name] for env in envs] == list(values), name
    assert envs[0]["MASTER_PORT"] != "0"
    for secret in (team.env["BALLAST_TOKEN"], (team.folder / "agent.token").read_text()):
        assert secret not in json.dumps(envs)


def test_a_command_inherits_no_descriptor_and_no_ignored_signal(ballast, scripts):
    line = "ls /proc/$$/fd; grep -E 'Sig(Ign|Blk)' /proc/self/status; cat"
    job = ballast.train(scripts("", command=["sh", "-c", line]))
    assert log_of(job).split() == ["0", "1", "2", "SigBlk:", "0" * 16, "SigIgn:", "0" * 16]


def test_arguments_reach_the_program_as_typed_and_no_shell_sees_them(ballast, scripts):
    words = ["$HOME", "; touch made", "`touch made`", "*", "a  b", "", "'", "é\n", "1e-4", "007"]
    spec = scripts('tell("words", json.dumps(sys.argv[1:]))')
    spec["command"] += words
    ballast.train(spec)
    assert json.loads(scripts.heard("words")) == words
    # A shell would run this file, and so would execvp.
    (scripts.folder / "bare").write_text("touch made\n")
    (scripts.folder / "bare").chmod(0o755)
    job = ballast.submit(scripts("", command=["./bare"]))
    assert "bare: Exec format error" in job.failure()
    assert job.causes() == ["INVALID"]
    assert not (scripts.folder / "made").exists()


def test_the_lasting_folder_outlives_attempts_and_goes_with_the_job(ballast, scripts):
    job = ballast.train(
        scripts("""
        notes = Path(os.environ["BALLAST_LASTING_FOLDER"], "notes")
        with notes.open("a") as file:
            print(os.environ["TORCHELASTIC_RESTART_COUNT"], os.getcwd(), file=file)
        sys.exit(ATTEMPT == 1)
        """)
    )
    notes = Path(job.show()["folder"], "lasting/notes")
    assert notes.read_text() == f"0 {scripts.folder}\n1 {scripts.folder}\n"
    ballast("delete", job.id)
    assert not notes.exists()
    assert (scripts.folder / "script0.py").exists()


def test_the_first_rank_to_fail_is_blamed_with_its_traceback(ballast, scripts):
    spec = scripts(
        """
        def load():
            try:
                {}["column"]
            except KeyError as error:
                raise ValueError("no <such> column") from error

        if RANK == 1:
            load()
        forever()
        """,
        ranks=3,
    )
    job = ballast.submit(spec)
    assert "the same error twice in a row" in job.failure()
    assert (job.causes(), job.attempts("culprit_rank")) == (["CRASH"] * 2, [1, 1])
    assert job.attempts("detail")[0] == "Rank 1 failed: ValueError: no <such> column."
    shown = ballast("show", job.id).stdout
    assert "KeyError: 'column'" in shown
    assert 'script0.py", line 7, in load' in shown


def test_errors_that_differ_are_retried_up_to_the_limit(ballast, scripts):
    job = ballast.submit(scripts("raise ValueError(ATTEMPT)", recovery={"max_restarts": 2}))
    assert "Giving up after 2 restarts (recovery.max_restarts is 2)." in job.failure()


def test_a_scripts_own_faults_do_not_set_its_node_aside(team, scripts):
    team.agent_flags = ["--allow-commands"]
    job = team.serve().join("a").join("b").train(scripts("sys.exit(3 * (ATTEMPT < 4))"))
    assert job.attempts("detail")[:3] == ["Rank 0 exited with status 3."] * 3
    assert job.events("NODE_SET_ASIDE") == []


@pytest.mark.parametrize(
    ("changes", "message", "attempts"),
    [
        ({"command": ["pyton", "x.py"]}, 'there is no program "pyton" on the PATH', 0),
        ({"command": ["./run.sh"]}, "run.sh: No such file or directory", 0),
        ({"command": ["./script0.py"]}, "script0.py: Permission denied", 0),
        ({"command": ["script0.py"]}, "write [./script0.py] or [python, script0.py]", 0),
        ({"command": ["python train.py"]}, "No shell splits a command", 0),
        ({"command": [sys.executable, "trian.py"]}, "trian.py': [Errno 2] No such file", 1),
        ({"command": [sys.executable, "-m", "trian"]}, "No module named trian", 1),
        ({"command": ["sh", "-c", "pyton x.py"]}, "pyton: not found", 1),
        ({"command": ["sh", "run.sh"]}, "run.sh: No such file", 1),
        ({"command": ["bash", "-c", "cd nowhere && true"]}, "cd: nowhere: No such file", 1),
    ],
)
def test_what_is_missing_is_named_at_once_with_no_retry(
    ballast, scripts, changes, message, attempts
):
    spec = scripts("", ranks=2, **changes)
    job = ballast.submit(spec)
    assert message in job.failure()
    assert (job.causes(), job.show()["restarts"]) == (["INVALID"] * attempts, 0)
    if attempts == 0:
        assert message in ballast("check", ballast.write(spec), status=2).stderr


def test_a_missing_workdir_is_refused_at_once(ballast, scripts):
    file = ballast.write(scripts("", workdir="nowhere"))
    assert "workdir: there is no folder" in ballast("submit", file, status=2).stderr
    assert "nowhere: No such file or directory" in ballast("check", file, status=2).stderr


def test_a_node_that_lacks_the_program_is_named(team, scripts):
    team.agent_flags = ["--allow-commands"]
    (scripts.folder / "nap").symlink_to(shutil.which("sleep"))
    team.serve().join("a", prefix=["env", f"PATH={scripts.folder}:{team.env['PATH']}"]).join("b")
    job = team.submit(scripts("", ranks=2, command=["nap", "999"]))
    assert re.search(r'no program "nap" on the PATH .* That was on b\.', job.failure())
    assert job.causes() == ["INVALID"]


def test_a_job_whose_program_was_missing_is_resumed_with_another(ballast, scripts):
    job = ballast.submit(scripts("", command=["pyton"])).wait("FAILED")
    job.resume("command=[echo, mended]")
    assert log_of(job.wait()) == "mended\n"
    assert "only if its command" in job.resume(status=2).stderr


def test_a_standalone_agent_runs_commands_only_if_its_operator_allows_it(team, scripts):
    job = team.serve().join("closed", 4).submit(scripts('tell("ran")', ranks=2))
    until(lambda: "--allow-commands" in job.show()["state_reason"], "it to say why it waits")
    team.join("open", 1, flags=["--allow-commands"])
    until(lambda: "and allow commands have 1" in job.show()["state_reason"], "the next reason")
    assert not (scripts.folder / "ran").exists()
    team.join("wide", 1, flags=["--allow-commands"])
    assert {rank["node"] for rank in job.wait().attempts("ranks")[0]} == {"open", "wide"}
    assert [team.node(name)["allows_commands"] for name in ("closed", "open")] == [False, True]


def test_only_its_user_and_admins_see_the_values_of_env(team, scripts):
    team.serve().join("a", flags=["--allow-commands"])
    ann, bob, screen = (
        {"BALLAST_TOKEN": team.token(*who)}
        for who in (("ann", "submitter"), ("bob", "submitter"), ("ann", "reader"))
    )
    file = team.write(scripts("link = Link(); link.begin(); link.save()", env={"KEY": "s3cret"}))
    job = team.job_in(team("submit", file, env=ann).stdout).wait()
    for words in (["show", job.id], ["jobs"], ["watch", job.id], ["wait", job.id]):
        seen = ["s3cret" in team(*words, "--json", env=e).stdout for e in (ann, {}, bob, screen)]
        assert seen == [True, True, False, False]
    assert "s3cret" not in Path(job.checkpoints()[0]["path"], "manifest.json").read_text()


def test_the_command_line_speaks_of_a_command_and_not_of_a_model(ballast, tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text("command: [printf, 'one\\r\\n1%%\\r2%%\\n\\n%s', two words]\n")
    assert "Program     /" in ballast("check", file).stdout
    output = ballast("run", file, "--set=resources.device=cpu").stdout
    job = ballast.job_in(output)
    assert "SUCCEEDED. Every rank exited with 0. 0 restarts." in output
    assert f"Folder:   {job.show()['folder']}/lasting" in output
    assert log_of(job) == "one\n1%\n2%\n\ntwo words\n"
    shown = ballast("show", job.id).stdout
    assert f"' 'two words'\nWorkdir    {tmp_path}\n" in shown
    assert not any(word in output + shown for word in ("Model", "export", "step 0", "Goodput"))
    assert (
        "ran a command" in ballast("export", job.id, tmp_path / "out", "--merge", status=2).stderr
    )
    assert [path.name for path in job.export().iterdir()] == ["lasting"]

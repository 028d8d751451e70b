"""Commands that use PyTorch, against torchrun. Its store listens on every address, so these
keep to network namespaces."""

import json
import subprocess
import sys

import pytest

from tests.e2e.commands import PROGRAMS, log_of
from tests.e2e.service import PATIENCE, until


@pytest.fixture
def inside(network, alone):
    alone.prefix = network[0]
    alone.up(prefix=alone.prefix)
    yield alone
    alone.close()


def torchrun(service, *words):
    command = [*service.prefix, sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    env = service.env | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [*command, *words], env=env, capture_output=True, text=True, check=True, timeout=PATIENCE
    ).stdout


def test_a_plain_torchrun_script_is_restarted_after_a_kill_and_ends_as_under_torchrun(inside):
    script = PROGRAMS / "plain_ddp.py"
    job = inside.submit(
        {"command": ["python", script, "ours.pt", "6"], "resources": {"ranks": 2, "device": "cpu"}}
    )
    attempt = job.attempt(1)
    until(lambda: all("waiting" in log_of(job, rank=rank) for rank in (0, 1)), "step 6", 0.2)
    attempt.kill(1)
    assert job.wait().causes() == ["CRASH", "COMPLETED"]
    assert job.attempts("detail")[0] == "Rank 1 was killed by SIGKILL."
    assert job.show()["restarts"] == 1
    weights = log_of(job, attempt=2).partition("from 6 to ")[2].strip()
    assert weights.startswith("[[[")
    assert f"from 0 to {weights}" in torchrun(inside, script, inside.folder / "theirs.pt")


def test_a_rank_has_every_variable_that_torchrun_gives_it(inside, scripts):
    dump = scripts.folder / "dump.py"
    dump.write_text(
        "import json, os, sys\n"
        "json.dump(dict(os.environ), open(sys.argv[1] + os.environ['RANK'], 'w'))\n"
    )
    torchrun(inside, "--max-restarts=5", dump, scripts.folder / "theirs")
    inside.train(scripts("", ranks=2, command=[sys.executable, dump, "ours"]))
    by_choice = {
        *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"),
        "TORCHELASTIC_USE_AGENT_STORE",
    }
    for rank in "01":
        ours, theirs = (json.loads(scripts.heard(name + rank)) for name in ("ours", "theirs"))
        # The launcher sets the one for itself.
        added = theirs.keys() - inside.env.keys() - {"TORCHELASTIC_SIGNALS_TO_HANDLE"}
        assert by_choice < added <= ours.keys()
        assert {name: ours[name] for name in added - by_choice} == {
            name: theirs[name] for name in added - by_choice
        }


def test_over_two_nodes_the_rank_that_raised_is_blamed_and_not_the_one_that_lost_it(
    network, team, scripts
):
    team.prefix, in_b, _ = network
    team.env["BALLAST_INSECURE"] = "1"
    team.agent_flags = ["--insecure", "--allow-commands"]
    team.serve("--insecure", host="192.0.2.1").join("a").join("b", prefix=in_b)
    spec = scripts(
        """
        import torch, torch.distributed as dist
        from torch.distributed.elastic.multiprocessing.errors import record

        @record
        def main():
            dist.init_process_group("gloo")
            total = torch.tensor(RANK + 1)
            dist.all_reduce(total)
            if RANK == 1:
                dist.destroy_process_group()
                hear("lost")
                torch.empty(int(total) << 60, dtype=torch.uint8)
            try:
                dist.all_reduce(total)
            finally:
                tell("lost")

        main()
        """,
        ranks=2,
        recovery={"max_restarts": 0},
    )
    spec["command"].remove("-S")
    job = team.submit(spec).wait("FAILED")
    (attempt,) = job.show()["attempts"]
    assert [rank["node"] for rank in attempt["ranks"]] == ["a", "b"]
    assert (attempt["cause"], attempt["culprit_rank"]) == ("OUT_OF_MEMORY", 1)
    assert f"you tried to allocate {3 << 60} bytes" in attempt["detail"]
    assert "torch.empty(int(total) << 60" in attempt["last_lines"]
    assert "gloo" in log_of(job, rank=0)
    assert (job.show()["folder"] + "/attempt-1/rank-1.error.json") in map(
        str, team.storage.rglob("*.json")
    )

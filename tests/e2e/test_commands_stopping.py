"""How a command's attempt is brought to its end, and that nothing of it is left."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import pytest

from tests.e2e.service import children, is_dead, until

pytestmark = pytest.mark.service

# A child, a child in a session of its own, and an orphan there that ignores SIGTERM.
TREE = """
if ATTEMPT > 1:
    sys.exit()
pids = [subprocess.Popen(["sleep", "999"], start_new_session=own).pid for own in (False, True)]
orphan = "trap '' TERM; sleep 999 >/dev/null & echo $!"
pids.append(int(subprocess.check_output(["sh", "-c", orphan], start_new_session=True)))
tell("tree", " ".join(map(str, [os.getpid(), *pids])))
hear("go")
"""

SAVES_ON_SIGTERM = """
if ATTEMPT > 1:
    sys.exit()
signal.signal(signal.SIGTERM, lambda *_: (tell(f"saved{RANK}"), sys.exit()))
tell(f"ready{RANK}")
forever()
"""


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def is_keeper(pid):
    return Path(f"/proc/{pid}/comm").read_text() == "ballast-keeper\n"


@pytest.mark.parametrize("end", ["exit", "kill", "keeper", "cancel", "pause"])
def test_the_whole_tree_ends_with_the_attempt(ballast, scripts, end):
    job = ballast.submit(scripts(TREE))
    pids = [int(word) for word in scripts.heard("tree").split()]
    assert job.attempt(1).pids == pids[:1]
    assert not any(map(is_dead, pids))
    if end == "exit":
        scripts.tell("go")
    elif end in ("kill", "keeper"):
        os.kill(pids[0] if end == "kill" else parent_of(pids[0]), signal.SIGKILL)
    else:
        ballast(end, job.id)
    ballast("wait", job.id, status=None)
    assert all(map(is_dead, pids))
    cause = {"exit": "COMPLETED", "cancel": "CANCELLED", "pause": "PAUSED"}.get(end, "CRASH")
    assert job.causes()[0] == cause


def test_the_whole_tree_ends_when_its_agent_is_killed(alone, scripts):
    job = alone.up().submit(scripts(TREE))
    pids = [int(word) for word in scripts.heard("tree").split()]
    pids.append(parent_of(pids[0]))
    os.kill(alone.endpoint()["agent_pid"], signal.SIGKILL)
    until(lambda: all(map(is_dead, pids)), "the keeper to end them all, and itself")
    assert job.wait().causes() == ["NODE_LOST", "COMPLETED"]


def test_a_pause_is_sigterm_and_a_script_that_then_exits_with_0_has_not_finished(ballast, scripts):
    spec = scripts(SAVES_ON_SIGTERM, ranks=2)
    # The shell dies at once, and the script behind it must still get its time.
    spec["command"] = ["sh", "-c", '"$@"; exit', "sh", *spec["command"]]
    job = ballast.submit(spec)
    scripts.heard("ready0"), scripts.heard("ready1")
    assert "is paused. Continue with" in ballast("pause", job.id).stdout
    assert len(list(scripts.folder.glob("saved?"))) == 2
    job.resume()
    assert (job.wait().causes(), job.show()["restarts"]) == (["PAUSED", "COMPLETED"], 0)


def test_preemption_signals_every_node_and_costs_no_restart(team, scripts):
    team.agent_flags = ["--allow-commands"]
    spec = scripts(SAVES_ON_SIGTERM, ranks=2, recovery={"resumable": True})
    low = team.serve().join("a").join("b").submit(spec)
    scripts.heard("ready0"), scripts.heard("ready1")
    high = team.train(scripts("", priority=1))
    assert (low.wait().causes(), low.show()["restarts"]) == (["PREEMPTED", "COMPLETED"], 0)
    assert low.attempts("detail")[0].startswith(f"It was sent SIGTERM, to make way for {high.id}")
    assert len(list(scripts.folder.glob("saved?"))) == 2


def test_a_command_that_is_not_known_to_resume_is_never_preempted(team, scripts):
    low = team.serve().join("a", flags=["--allow-commands"]).submit(scripts('hear("go")'))
    low.attempt(1)
    high = team.submit(scripts("", priority=1))
    until(lambda: "1 CPU slot to be free" in high.show()["state_reason"], "it to wait its turn")
    scripts.tell("go")
    high.wait()
    assert low.causes() == ["COMPLETED"]


@pytest.mark.parametrize("as_slurm_does", [False, True])
def test_when_one_agent_leaves_all_ranks_get_sigterm(team, scripts, as_slurm_does):
    team.agent_flags = ["--allow-commands"]
    job = team.serve().join("a").join("b").submit(scripts(SAVES_ON_SIGTERM, ranks=2))
    scripts.heard("ready0"), scripts.heard("ready1")
    rank = job.attempt(1).pids[1]
    for pid in [parent_of(rank), rank] if as_slurm_does else []:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    team.agents["b"].terminate()
    assert team.agents["b"].wait() == 0
    team.join("c")
    assert (job.wait().causes(), job.show()["restarts"]) == (["PREEMPTED", "COMPLETED"], 0)
    assert len(list(scripts.folder.glob("saved?"))) == 2


def test_a_script_that_ignores_sigterm_is_killed_after_the_grace(team, scripts):
    team.serve().join("a", flags=["--allow-commands", "--stop-grace=1s"])
    job = team.submit(
        scripts('signal.signal(signal.SIGTERM, signal.SIG_IGN); tell("ready"); forever()')
    )
    scripts.heard("ready")
    team("pause", job.id)
    assert job.attempts("detail") == ["It was paused, by SIGTERM."]


def test_silence_is_a_hang_only_past_a_timeout_that_the_job_gives(ballast, scripts):
    code = 'print("up"); tell(f"ready{RANK}"); ATTEMPT > 1 or hear("go")'
    patient = ballast.submit(scripts(code))
    patient.attempt(1)
    job = ballast.train(scripts(code, ranks=2, recovery={"hang_timeout": "2s"}))
    assert job.causes() == ["HANG", "COMPLETED"]
    assert job.attempts("detail")[0].startswith("It gave no sign of life for ")
    scripts.tell("go")
    assert patient.wait().causes() == ["COMPLETED"]


def test_a_suspended_rank_is_blamed_for_the_hang(ballast, scripts):
    code = """
    if ATTEMPT == 1 and RANK == 1:
        tell("stopping")
        os.kill(os.getpid(), signal.SIGSTOP)
    while not Path("stopping").exists():
        print("waiting")
        time.sleep(0.05)
    print("alone")
    ATTEMPT > 1 or forever()
    """
    job = ballast.train(scripts(code, ranks=2, recovery={"hang_timeout": "2s"}))
    assert (job.causes()[0], job.attempts("culprit_rank")[0]) == ("HANG", 1)
    assert job.attempts("detail")[0].startswith("Rank 1 was suspended")


def test_faults_at_any_moment_leave_no_process_and_no_hole_in_the_history(team, scripts):
    """Many strike while ranks start or end, where the tests above wait for calm."""
    code = """
    child = subprocess.Popen(["sleep", "999"], start_new_session=True)
    with open("pids", "a") as pids:
        print(os.getpid(), child.pid, file=pids)
    link = Link()
    tell(f"loaded{ATTEMPT}-{RANK}")
    for rank in range(3):
        hear(f"loaded{ATTEMPT}-{rank}")
    link.begin()
    while RANK == 0 and not Path("enough").exists():
        link.train(link.step + 1)
        assert link.step % 3 or not link.save()
        time.sleep(0.01)
    hear("enough")
    """
    team.agent_flags = ["--allow-commands"]
    job = (
        team.serve()
        .join("a", 2)
        .join("b")
        .submit(scripts(code, ranks=3, recovery={"max_restarts": 100}))
    )
    chance = random.Random(0)
    for fault in ["rank", "keeper", "pause", "cancel", "agent"] * 3:
        node = chance.choice("ab")
        agent = team.agents[node]
        time.sleep(chance.uniform(0, 0.3))
        if fault == "agent":
            agent.kill()
            agent.wait()
            team.join(node, 2 if node == "a" else 1)
        elif fault in ("pause", "cancel"):
            team(fault, job.id)
            job.resume()
        else:
            with contextlib.suppress(IndexError, OSError):  # There may be none just now.
                keeper = chance.choice([pid for pid in children(agent.pid) if is_keeper(pid)])
                os.kill(keeper if fault == "keeper" else children(keeper)[0], signal.SIGKILL)
    until(job.checkpoints, "a checkpoint")
    scripts.tell("enough")
    assert job.wait().column("step") == list(range(1, job.show()["step"] + 1))
    assert set(job.causes()) <= {"CRASH", "PAUSED", "CANCELLED", "NODE_LOST", "COMPLETED"}
    until(lambda: all(map(is_dead, scripts.heard("pids").split())), "every process to be gone")

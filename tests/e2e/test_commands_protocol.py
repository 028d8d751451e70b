"""The node's side of docs/script-protocol.md, and scripts that abuse it."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.e2e.commands import log_of
from tests.e2e.service import until

pytestmark = pytest.mark.service

MIB = 1 << 20

# Its first attempt saves at 2, 4 and 6, and dies at 7.
SAVER = """
link = Link()
if link.step:
    text = Path(link.start["resume_folder"], "optimizer/état 0.bin").read_text()
    assert text == f"step {link.step}", text
link.begin(total_steps=8)
for step in range(link.step + 1, 9):
    link.train(step)
    if step == 7 and ATTEMPT == 1:
        tell("dying")
        hear("go")
        os._exit(9)
    assert step % 2 or not link.save()
"""


def test_any_files_are_a_checkpoint_that_is_committed_resumed_and_passed_on(ballast, scripts):
    scripts.tell("go")
    job = ballast.train(scripts(SAVER))
    assert (job.attempts("start_step"), job.attempts("lost_steps")) == ([0, 6], [1, 0])
    assert job.column("loss") == [1 / step for step in range(1, 9)]
    assert job.column("attempt") == [1] * 6 + [2] * 2
    assert job.metric("ballast_job_step") == 8
    older, newest = job.checkpoints()
    assert (older["step"], newest["step"], newest["rank_count"]) == (6, 8, 1)
    assert [file["path"] for file in newest["files"]] == [".metadata", "optimizer/état 0.bin"]
    folder = Path(job.show()["folder"])
    until(lambda: len(list(folder.glob("*/step-*"))) == 2, "old checkpoints to go")

    heir = ballast.train(scripts(SAVER, checkpoint={"resume_from": older["path"]}))
    assert heir.attempts("start_step") == [6, 6]
    assert heir.column("step") == [7, 8]
    heir.resume("env.AGAIN=1")
    assert heir.wait().attempts("start_step") == [6, 6, 8], "it is brought in only once"


def test_a_damaged_checkpoint_is_passed_over_before_the_script_sees_it(ballast, scripts):
    job = ballast.submit(scripts(SAVER))
    scripts.heard("dying")
    (job.attempt(1).folder / "step-6/optimizer/état 0.bin").write_text("step X")
    scripts.tell("go")
    assert job.wait().causes() == ["CRASH", "STORAGE", "COMPLETED"]
    assert "état 0.bin" in job.events("CHECKPOINT_DAMAGED")[0]
    assert job.column("attempt") == [1] * 4 + [3] * 4


def test_a_checkpoint_that_a_killed_agent_never_reported_is_found(team, scripts):
    flags = ["--allow-commands"]
    job = team.serve().join("a", flags=flags).submit(scripts('hear("away")' + SAVER))
    job.attempt(1)
    team.stop_server()
    scripts.tell("away")
    scripts.heard("dying")
    os.kill(team.agents["a"].pid, signal.SIGKILL)
    team.agents["a"].wait()
    team.serve().join("a", flags=flags)
    assert job.wait().causes() == ["NODE_LOST", "COMPLETED"]
    assert job.column("attempt") == [1] * 6 + [2] * 2


def test_a_save_that_breaks_a_rule_is_refused_with_the_reason(ballast, scripts):
    job = ballast.train(
        scripts("""
        link = Link()
        errors = [link.save()]
        link.begin()
        link.train(1)
        (link.folder() / "latest").symlink_to("/etc/passwd")
        errors.append(link.save())
        (link.folder() / "latest").unlink()
        errors += [link.save(), link.save()]
        link.step = 5
        tell("errors", json.dumps([*errors, link.save()]))
        """)
    )
    early, link, none, again, ahead = json.loads(scripts.heard("errors"))
    assert "before `started`" in early
    assert "latest is a link" in link
    assert not none
    assert "of step 1 already" in again
    assert "step 5 has not been reported" in ahead
    assert [checkpoint["step"] for checkpoint in job.checkpoints()] == [1]


def test_a_script_that_listens_is_preempted_and_paused_with_nothing_lost(alone, scripts):
    code = """
    link = Link(listens=True)
    link.begin()
    link.train(3 * ATTEMPT)
    if ATTEMPT < 3:
        tell(f"told{ATTEMPT}", *link.read())
        assert not link.save()
        link.say(finished=False)
    """
    job = alone.up(cpu_slots=1).submit(scripts(code))
    job.attempt(1, step=3)
    alone.train(scripts("", priority=1))
    job.attempt(2, step=6)
    assert "paused at step 6" in alone("pause", job.id).stdout
    job.resume()
    assert job.wait().causes() == ["PREEMPTED", "PAUSED", "COMPLETED"]
    assert [scripts.heard("told1"), scripts.heard("told2")] == ["yield", "stop"]
    assert (job.attempts("start_step"), job.show()["restarts"]) == ([0, 3, 6], 0)


@pytest.mark.parametrize(("fits", "sizes"), [(2, [7, 4, 2]), (0, [7, 4, 2, 1])])
def test_running_out_of_memory_halves_the_micro_batch_down_to_1(ballast, scripts, fits, sizes):
    code = f"""
    link = Link()
    rows = link.start.get("max_micro_batch_size") or 7
    link.begin(batch_size=28, micro_batch_size=rows)
    bytearray((rows > {fits}) << 60)
    link.train(1)
    """
    job = ballast.submit(scripts(code, recovery={"max_restarts": 0}))
    job.wait("SUCCEEDED" if fits else "FAILED")
    assert job.attempts("micro_batch_size") == sizes
    assert job.causes()[:2] == ["OUT_OF_MEMORY"] * 2
    assert "micro-batch 7 -> 4; the batch is still 28" in job.attempts("action")[0]


def test_the_kernels_kill_of_a_shells_child_is_running_out_of_memory(cramped, alone, scripts):
    spec = scripts('ATTEMPT > 1 or b"x" * (2 << 30)')
    spec["command"] = ["sh", "-c", '"$@"; exit', "sh", *spec["command"]]
    job = alone.up(prefix=cramped).train(spec)
    assert job.causes() == ["OUT_OF_MEMORY", "COMPLETED"]
    assert "killed by the kernel" in job.attempts("detail")[0]


def test_a_rank_that_names_its_failure_has_failed_even_if_it_never_exits(ballast, scripts):
    code = 'Link().say(failure={"cause": "INVALID", "message": "No such column."}); forever()'
    job = ballast.submit(scripts(code))
    assert job.failure().startswith("No such column. A restart would meet the same fault")


def test_a_second_connection_and_an_unknown_version_are_refused(ballast, scripts):
    code = """
    newer, first, second = Link(version=2), Link(), Link()
    tell("answers", json.dumps([newer.answer, second.answer]))
    first.begin()
    first.train(1)
    """
    assert ballast.train(scripts(code)).column("step") == [1]
    newer, second = json.loads(scripts.heard("answers"))
    assert "speaks version 1" in newer["refused"]
    assert "has a connection already" in second["refused"]


def test_garbage_on_the_socket_is_dropped_and_what_follows_it_counts(ballast, scripts):
    code = r"""
    import random
    link = Link()
    link.begin()
    link.train(2)
    for junk in (b"[" * 60_000, b"x" * (5 << 20), random.Random(0).randbytes(1 << 16), b"null"):
        link.socket.sendall(junk + b"\n")
    link.say(progress={"state": {"step": 1}, "step": {"loss": 9}})
    link.say(progress={"state": {"step": 3}, "step": {"loss": "NaN"}})
    link.say(progress={"state": {"step": 4}, "step": {"loss": 4, "seconds": 1e300}})
    link.say(event={"kind": "ATTEMPT_ENDED", "message": "forged"})
    link.say(event={"kind": "WARNING", "message": "é" * 5000})
    link.socket.sendall(b'{"progress": {"sta')
    """
    job = ballast.train(scripts(code))
    assert list(zip(job.column("step"), job.column("loss"), strict=True)) == [
        (1, 1),
        (2, 0.5),
        (4, 4),
    ]
    *dropped, no_row, long = job.events("WARNING")
    assert len(dropped) == 3
    assert dropped[1] == "A line from rank 0 was dropped: it is longer than 64 KiB."
    assert (no_row, long) == ("The loss of step 3 is not finite, so it has no row.", "é" * 1024)
    assert len(job.events("ATTEMPT_ENDED")) == 1


def test_a_flood_on_the_socket_holds_up_no_other_job_nor_its_own_cancel(ballast, scripts):
    flood = ballast.submit(
        scripts("""
        link = Link()
        link.begin()
        for count in range(1 << 60):
            link.say(event={"kind": "WARNING", "message": "again"})
            count == 20_000 and tell("flooding")
        """)
    )
    scripts.heard("flooding")
    assert len(ballast.train(scripts("link = Link(); link.begin(); link.train(5)")).steps()) == 5
    ballast("cancel", flood.id)
    assert 1000 <= flood.events("WARNING").count("again") < 10_000


def test_a_flooded_log_keeps_its_beginning_and_its_end_within_the_limit(ballast, scripts):
    code = """
    print("first")
    for number in range(70):
        print(str(number % 10) * (1 << 20))
    raise ValueError("last")
    """
    job = ballast.submit(scripts(code, recovery={"max_restarts": 0}))
    assert job.failure().startswith("Rank 0 failed: ValueError: last.")
    parts = list(Path(job.show()["folder"]).glob("attempt-1/rank-0.log*"))
    assert 32 * MIB < sum(part.stat().st_size for part in parts) <= 48 * MIB
    lines = log_of(job).splitlines()
    assert (lines[0], lines[-1]) == ("first", "ValueError: last")
    assert "[32.0 MiB are left out here: the log passed its limit.]" in lines
    job.discard_files()

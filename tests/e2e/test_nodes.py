"""Jobs that span agents, and nodes that fail, leave or are drained."""

import os
import re
import signal
import subprocess

import pytest

from tests.e2e.apart import ENDLESS, after_more_steps, nodes_of
from tests.e2e.service import is_dead, merged, until
from tests.e2e.team import make_certificate


@pytest.mark.service
def test_a_job_over_two_nodes_survives_a_kill_a_hang_and_a_cancel(team, moving_spec, calm_run):
    changes = {"checkpoint": {"every_steps": None}, "recovery": {"hang_timeout": "3s"}}
    job = team.serve().join("a").join("b").submit(merged(moving_spec, changes))
    after_more_steps(job, 1).kill(1)
    os.kill(after_more_steps(job, 2).pids[1], signal.SIGSTOP)
    after_more_steps(job, 3)
    team("cancel", job.id)
    job.resume()
    job.wait().assert_same_run_as(calm_run)
    assert job.causes() == ["CRASH", "HANG", "CANCELLED", "COMPLETED"]
    assert job.attempts("restored_from") == ["NOTHING", "SNAPSHOT", "SNAPSHOT", "CHECKPOINT"]
    assert nodes_of(job) == [["a", "b"]] * 4
    assert job.attempts("culprit_rank")[:2] == [1, 1]
    assert "That rank ran on b." in job.attempts("detail")[1]


def test_drain_lets_jobs_finish_now_moves_them_and_sigterm_saves_them(team, moving_spec, calm_run):
    team.serve().join("a", 2).join("b", 3)
    job = team.submit(merged(moving_spec, {"checkpoint": {"every_steps": None}}))
    assert job.attempt(1, step=1).nodes == ["a", "a"]
    assert "go on to their ends" in team("drain", "a").stdout
    job.attempt(1, step=job.show()["step"] + 3)
    assert (team.node("a")["state"], job.causes()) == ("DRAINING", ["CAUSE_UNSPECIFIED"])
    team("drain", "a", "--now")

    # As Slurm does it: every process at once.
    for pid in [*after_more_steps(job, 2).pids, team.agents["b"].pid]:
        os.kill(pid, signal.SIGTERM)
    assert team.agents["b"].wait() == 0
    until(
        lambda: "a takes none: drained by" in job.show()["state_reason"], "it to say why it waits"
    )
    assert (job.show()["state"], team.node("b")["state"]) == ("QUEUED", "LEFT")
    team("undrain", "a")
    job.wait().assert_same_run_as(calm_run)
    assert job.causes() == ["PREEMPTED", "PREEMPTED", "COMPLETED"]
    assert nodes_of(job) == [["a", "a"], ["b", "b"], ["a", "a"]]
    assert (job.show()["restarts"], set(job.attempts("lost_steps"))) == (0, {0})
    team.agents["a"].kill()
    until(lambda: team.node("a")["state"] == "DISCONNECTED", "it to be missed")
    team("drain", "a")
    assert team.node("a")["state"] == "LEFT"
    assert "There is no node" in team("drain", "c", status=2).stderr


def test_a_job_that_keeps_failing_moves_and_only_three_set_a_node_aside(team, moving_spec):
    spec = merged(moving_spec, ENDLESS | {"checkpoint": {"every_steps": None}})
    job = team.serve().join("bad", 2).join("good", 3).submit(spec)
    for number in range(1, 4):
        after_more_steps(job, number).kill(0)
    job.attempt(4)
    assert [nodes[0] for nodes in nodes_of(job)] == ["bad"] * 3 + ["good"]
    assert job.attempts("restored_from")[3] == "CHECKPOINT", "its snapshot was saved first"
    for _ in range(2):
        assert team.node("bad")["state"] == "READY"
        team("cancel", job.id)
        job = team.submit(spec)
        after_more_steps(job, 1).kill(0)
        job.attempt(2)
    assert [nodes[0] for nodes in nodes_of(job)] == ["bad", "good"]
    (event,) = job.events("NODE_SET_ASIDE")
    assert event.startswith("bad is set aside: it was at fault 3 times")
    assert team.metrics()['ballast_node_state{node="bad",state="SET_ASIDE"}'] == 1
    team("undrain", "bad")
    assert team.node("bad")["state"] == "READY"


def test_a_node_that_the_job_cannot_do_without_is_not_set_aside(team, moving_spec):
    team.serve().join("a").join("b")
    for _ in range(3):
        job = team.submit(merged(moving_spec, ENDLESS))
        after_more_steps(job, 1).kill(1)
        job.attempt(2)
        team("cancel", job.id)
        assert job.events("NODE_SET_ASIDE") == []


def test_a_node_that_cannot_see_the_storage_joins_those_that_do(team, moving_spec, calm_run):
    job = team.serve().join("sees").submit(moving_spec)
    until(lambda: job.events("PREPARED"), "the job to be prepared in place")
    assert not (team.storage / "chunks").exists(), "what the nodes see is not uploaded"
    blind = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs tmpfs "$0" && exec "$@"',
        team.storage,
    ]
    if subprocess.run([*blind, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user may not mount a tmpfs in a namespace")
    team.join("unsighted", prefix=blind)
    assert [team.node(name)["storage_access"] for name in ("sees", "unsighted")] == [
        "FOLDER",
        "SERVER",
    ]
    job.wait().assert_same_run_as(calm_run)
    assert (job.causes(), nodes_of(job)) == (["COMPLETED"], [["sees", "unsighted"]])


def test_over_tls_a_job_shrinks_when_a_node_is_cut_off_and_grows_when_it_returns(
    network, team, text_spec
):
    team.prefix, in_b, set_cable = network
    certificate, key = make_certificate(team.folder, "192.0.2.1")
    team.env["BALLAST_CA_FILE"] = str(certificate)
    team.agent_flags = ["--ca-file", certificate]
    team.serve("--tls-cert", certificate, "--tls-key", key, "--node-timeout=4s", host="192.0.2.1")
    team.join("a").join("b", prefix=in_b)
    assert team.node("b")["address"] == "192.0.2.2"
    spec = text_spec(
        resources={"min_ranks": 1},
        training={"steps": 10**6, "batch_size": 4, "micro_batch_size": 2, "precision": "fp32"},
        optimizer={"learning_rate": 1e-5},
        checkpoint={"every_steps": 10},
    )
    job = team.submit(spec)
    first = job.attempt(1, step=25)
    set_cable("down")
    after_more_steps(job, 2)
    assert not is_dead(first.pids[1]), "it lives on behind the cut"
    set_cable("up")
    after_more_steps(job, 3)
    team("pause", job.id)
    assert is_dead(first.pids[1])
    assert job.causes() == ["NODE_LOST", "RESIZED", "PAUSED"]
    assert nodes_of(job) == [["a", "b"], ["a"], ["a", "b"]]
    assert job.attempts("start_step")[1] >= 20
    assert job.attempts("lost_steps")[1] == 0

    assert {checkpoint["state"] for checkpoint in job.checkpoints()} == {"COMMITTED"}
    job.export()
    calm = team.train(
        merged(spec, {"resources": {"ranks": 1}, "training": {"steps": job.show()["step"]}})
    )
    assert job.column("loss") == pytest.approx(calm.column("loss"), rel=1e-4)
    assert re.search("CPU slot of a \\(it would like 2\\)", job.events("ATTEMPT_STARTED")[1])

"""A script whose node is slow, or cannot save."""

import os
import socket
import threading

import pytest

from ballast.train import Run, Stopped
from ballast.train._link import MOST_WAITING
from tests.e2e.service import until
from tests.train import toy
from tests.train.node import Node
from tests.train.ranks import on_ranks


@pytest.fixture
def node(tmp_path, monkeypatch):
    node = Node(tmp_path)
    monkeypatch.setenv("BALLAST_SOCKET", f"@{node.name}")
    yield node
    node.awake.set()
    node.link.shutdown(socket.SHUT_RDWR)
    node.listener.close()


def reporting(steps):
    run, model = Run(steps=steps), toy.Model()
    run.restore(model, *toy.optimizer_for(model))
    for _ in run.follow(range(steps)):
        run.report(run.steps_done + run.rank)
        yield run


def test_a_node_that_reads_nothing_holds_no_step_up(node):
    steps = 3 * MOST_WAITING
    for run in reporting(steps):
        if run.steps_done == steps:
            assert node.heard == []
            assert len(run._host.link._waiting) <= MOST_WAITING
            node.awake.set()
    until(lambda: node.all("finished") == [True], "the exit report")
    reported = [progress["state"]["step"] for progress in node.all("progress")]
    assert reported == sorted(reported)
    assert reported[-1000:] == [*range(steps - 998, steps + 1), steps]
    assert any("rows and events were lost" in event["message"] for event in node.all("event"))


def test_checkpoints_that_the_node_has_not_answered_are_bounded(node, tmp_path):
    node.start["checkpoint"] = {"every_steps": 1}
    for run in reporting(10):
        if run.steps_done == 10:
            assert node.heard == []
            node.awake.set()
    assert [save["state"]["step"] for save in node.all("save")] == [1, 2, 3, 4, 10]
    assert [event["kind"] for event in node.all("event")] == ["STORAGE_SLOW"]


def test_the_best_step_waits_for_the_node_and_is_not_put_off(node):
    node.start["checkpoint"] = {"every_steps": 1, "keep_best": 1}
    for run in reporting(7):
        if run.steps_done == 5:
            run.evaluate(lambda: 0.5)
            threading.Timer(0.2, node.awake.set).start()
    [best] = [save for save in node.all("save") if "validation_loss" in save]
    assert (best["state"]["step"], best["validation_loss"]) == (5, 0.5)


def told_at_step_2(node, order):
    """The save that follows, of step 3, fails."""
    node.errors.append("No space left on device")
    node.awake.set()
    for run in reporting(10):
        if run.steps_done == 2:
            node.say({order: True})
            until(lambda link=run._host.link: link.told_to_stop or link.told_to_yield, order)


def test_a_failed_save_calls_a_yield_off(node, tmp_path):
    told_at_step_2(node, "yield")
    until(lambda: node.all("finished") == [True], "the exit report")
    (failure,) = node.all("save_failed")
    assert (failure["yield_called_off"], failure["blocking"]) == (True, False)
    assert "step 3 could not be saved: No space left" in failure["message"]
    assert not (tmp_path / "step-3").exists()


def test_a_stop_waits_until_a_save_succeeds(node, tmp_path):
    with pytest.raises(Stopped) as stop:
        told_at_step_2(node, "stop")
    assert stop.value.code == 0
    until(lambda: node.all("finished") == [False], "the exit report")
    assert [failure["blocking"] for failure in node.all("save_failed")] == [True]
    assert [save["state"]["step"] for save in node.all("save")] == [3, 3]
    assert (tmp_path / "step-3/ballast.json").exists()


def stopped_on_rank_1(folder):
    node = Node(folder)
    node.awake.set()
    os.environ["BALLAST_SOCKET"] = f"@{node.name}"
    try:
        for run in reporting(1000):
            if (run.rank, run.steps_done) == (1, 100):
                node.say({"stop": True})
                until(lambda link=run._host.link: link.told_to_stop, "the order")
    except Stopped:
        until(lambda: node.all("finished"), "the exit report")
    return run.steps_done, {p["state"]["step"]: p["step"]["loss"] for p in node.all("progress")}


def test_ranks_that_only_report_get_mean_losses_and_stop_together(tmp_path):
    (step, losses), (other, _) = on_ranks(2, stopped_on_rank_1, tmp_path)
    assert 100 < step == other <= 133
    assert losses == {number: number - 0.5 for number in range(1, step + 1)}


def test_a_failure_that_the_script_swallows_still_reaches_the_node(node):
    node.awake.set()
    run, model = Run(steps=3), toy.Model()
    run.restore(model, *toy.optimizer_for(model))
    with pytest.raises(ZeroDivisionError):
        run.step(next(batches := run.batches(toy.dataset(4))), lambda _: 1 / 0)
    batches.close()
    failure = until(lambda: node.all("failure"), "the failure")[0]
    assert (failure["cause"], failure["message"]) == (
        "CRASH",
        "ZeroDivisionError: division by zero",
    )

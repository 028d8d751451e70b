"""The helper's side of tests/step_rules.json."""

import json
import math
from pathlib import Path

import pytest

from ballast.train._errors import is_out_of_memory
from ballast.train._policy import saving
from ballast.train._policy.batch_order import Order, cut
from ballast.train._policy.replay import Replays, Verdict, clip_factor, wide_micro_batch
from ballast.train._policy.scaler import Scaler
from ballast.train._settings import Checkpoint, LossScale, Recovery
from ballast.train._state import Totals

CASES = json.loads((Path(__file__).parents[1] / "step_rules.json").read_text())


@pytest.mark.parametrize("case", CASES["scaler"])
def test_the_scaler_moves(case):
    rules, scaler, scales = LossScale(initial=16, **case["rules"]), Scaler(16), []
    for step in case["steps"]:
        scaler = scaler.after(rules, overflowed=step == "X")
        scales.append(scaler.scale)
    assert scales == case["scales"]


@pytest.mark.parametrize("case", CASES["shares"])
def test_ranks_share_a_batch(case):
    ranks = len(case["sizes"])
    shares = [cut(range(case["rows"]), rank, ranks, micro_batch=2) for rank in range(ranks)]
    assert [sum(map(len, share)) for share in shares] == case["sizes"]


def test_running_out_of_memory_is_known_by_its_words():
    texts = CASES["out_of_memory"] + CASES["not_out_of_memory"]
    assert [t for t in texts if is_out_of_memory(RuntimeError(t))] == CASES["out_of_memory"]


@pytest.mark.parametrize("case", CASES["replays"])
def test_a_batch_is_run_until_it_is_settled(case):
    spec, state = case["spec"], case["state"]
    rules = LossScale(**spec.get("loss_scale", {})), Recovery(**spec.get("recovery", {}))
    totals = Totals(**state | {"scaler": Scaler(**state["scaler"])})
    replays, runs = Replays(spec["training"]["precision"], "fp32", rules, totals), []
    bad = {"forward": (math.nan, math.nan), "gradient": (1, math.inf)}
    while replays.outcome == "run":
        verdict = case["verdicts"][len(runs)]
        runs.append("wide" if replays.widened else replays.scale)
        replays.take(Verdict(*bad.get(verdict, (verdict, 1)), where="w"))
    assert (runs, replays.outcome) == (case["runs"], case["outcome"])
    assert replays.scaler_after().scale == case["scale"]
    assert [": ".join(event) for event in replays.events()] == case["events"]
    if "divergence" in case:
        assert replays.divergence() == case["divergence"]


def test_a_wide_run_takes_smaller_micro_batches_and_gradients_are_clipped():
    for micro_batch, wide, wanted in CASES["wide_micro_batches"]:
        assert wide_micro_batch(micro_batch, wide) == wanted
    for norm, limit, wanted in CASES["clipping"]:
        assert clip_factor(norm, limit) == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize("case", CASES["orders"])
def test_rows_come_in_one_order(case):
    order, seen = Order(case["rows"], 6, case["seed"], shuffle=True), case["rows_seen"]
    assert [order.row_at(seen + n) for n in range(order.size_after(seen))] == case["batch"]


def test_a_checkpoint_is_due():
    for every, saved, step, due in CASES["due"]:
        assert saving.is_step_due(Checkpoint(every_steps=every), saved, step) == due
    for case in CASES["best"]:
        rules, best, marks = Checkpoint(keep_best=case["keep_best"]), [], ""
        for loss in case["losses"]:
            among, best = saving.remember_validation(rules, loss, best)
            marks += "B" if among else "."
        assert marks == case["best"]
    delays = CASES["retry_seconds"]
    assert [saving.next_retry_delay(before) for before in [0, *delays[:-1]]] == delays


@pytest.mark.parametrize("case", CASES["retention"])
def test_old_checkpoints_expire(case):
    rules = Checkpoint(keep=case["keep"], keep_best=case["keep_best"])
    assert saving.expired(rules, case["losses"]) == case["expired"]

"""The helper's side of tests/step_rules.json."""

import json
from pathlib import Path

import pytest

from ballast.train._errors import is_out_of_memory
from ballast.train._order import cut
from ballast.train._scaler import Scaler
from ballast.train._settings import LossScale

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

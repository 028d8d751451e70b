"""The step function, against plain PyTorch."""

import itertools
import json

import pytest
import torch

from ballast.train import DivergedError, Run, SetupError
from tests.train import toy
from tests.train.ranks import on_ranks
from tests.train.toy import KILLED, LAYOUTS, assert_follows_pytorch, batches_of, dataset, train


def train_each(folder, cases):
    return [train(folder / str(number), **case) for number, case in enumerate(cases)]


def on_two_ranks(folder, cases):
    """Each case, with its ranks' results. One launch serves them all."""
    return zip(cases, zip(*on_ranks(2, train_each, folder, cases), strict=True), strict=True)


def totals(folder, step):
    return json.loads((folder / f"step-{step}/ballast.json").read_text())["totals"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_resume_into_a_step_where_a_rank_has_no_rows_keeps_the_scale(tmp_path, layout):
    job = {
        "data": dataset(9),
        "epochs": 4,
        "batch_size": 4,
        "precision": "fp16",
        "loss_scale": {"initial": 2**20, "growth_interval": 2, "hysteresis": 2},
        "checkpoint": {"every_steps": 1},
    }
    calm = on_ranks(2, train, tmp_path / "calm", layout, **job)
    assert_follows_pytorch(calm, job["data"], precision="fp16")
    on_ranks(2, train, tmp_path / "hit", layout, die_at=6, status=KILLED, **job)
    resumed = on_ranks(2, train, tmp_path / "hit", layout, **job)

    assert resumed[1].rows[0] == []
    assert resumed[0].steps == calm[0].steps[5:]
    assert len({step.loss_scale for step in resumed[0].steps}) > 1
    assert torch.equal(resumed[0].weights, calm[0].weights)
    assert totals(tmp_path / "hit", 12) == totals(tmp_path / "calm", 12)


def test_short_and_ragged_epochs_use_each_row_once_with_one_update_a_step(tmp_path):
    job = {"epochs": 3, "batch_size": 8, "micro_batch_size": 3, "precision": "fp16"}
    cases = [{"layout": lay, "data": dataset(n), **job} for lay in LAYOUTS for n in (1, 5, 19)]
    for case, ranks in on_two_ranks(tmp_path, cases):
        count = len(case["data"])
        epochs = [[], [], []]
        for epoch, rows in zip(ranks[0].epochs, batches_of(*ranks), strict=True):
            epochs[epoch] += rows
        assert [sorted(rows) for rows in epochs] == [list(range(count))] * 3
        assert count < 19 or epochs[0] != epochs[1]
        assert len(ranks[0].steps) == 3 * -(-count // 8)
        assert_follows_pytorch(ranks, case["data"], precision="fp16")


def test_16_bit_weights_train_in_every_precision_whole_or_with_lora(tmp_path):
    ways = itertools.product(
        LAYOUTS, (torch.float16, torch.bfloat16), (False, True), toy.TOLERANCES
    )
    cases = [
        {"layout": layout, "model": {"stored": stored, "lora": lora}, "precision": precision}
        | {"steps": 3, "batch_size": 6}
        for layout, stored, lora, precision in ways
    ]
    for case, ranks in on_two_ranks(tmp_path, cases):
        assert_follows_pytorch(ranks, model=case["model"], precision=case["precision"])


def test_no_overflow_costs_a_batch_and_the_tensor_is_named(tmp_path):
    job = {"steps": 4, "batch_size": 6, "micro_batch_size": 2, "precision": "fp16"}
    kinds = {
        "the gradient of last.bias": {"loss_scale": {"initial": 2**40}, "model": {}},
        "the output of first": {"model": {"gain": 1.2e5}},
        "first.weight": {"model": {"outlier": 1e5}},
    }
    cases = [{"layout": layout, **job, **kind} for layout in LAYOUTS for kind in kinds.values()]
    for (case, ranks), tensor in zip(on_two_ranks(tmp_path, cases), [*kinds] * 3, strict=True):
        assert_follows_pytorch(ranks, model=case["model"], precision="fp16")
        assert f"first in {tensor}." in ranks[0].told[0]
        steps = ranks[0].steps
        assert [step.widened for step in steps] == [bool(case["model"])] * 4
        if "loss_scale" in case:
            assert steps[0].loss_scale == 2 ** (40 - steps[0].overflows) < 2**20


def test_a_replay_draws_the_same_dropout(tmp_path):
    job = {"steps": 3, "batch_size": 4, "precision": "fp16", "model": {"dropout": 0.5}}
    replayed = train(tmp_path / "a", loss_scale={"initial": 2**30}, **job)
    direct = train(tmp_path / "b", loss_scale={"initial": replayed.steps[0].loss_scale}, **job)
    assert (replayed.steps[0].overflows > 0, direct.steps[0].overflows) == (True, 0)
    assert torch.equal(replayed.weights, direct.weights)


def test_passes_and_ranks_without_targets_add_nothing(tmp_path):
    data = dataset(12, sparse=True)
    job = {"data": data, "epochs": 3, "batch_size": 12, "micro_batch_size": 2}
    for _, ranks in on_two_ranks(tmp_path, [{"layout": layout, **job} for layout in LAYOUTS]):
        assert_follows_pytorch(ranks, data)
    # With one row that has targets, one rank has none in any pass.
    job["data"] = data = data[1:9]
    for _, ranks in on_two_ranks(tmp_path / "bare", [{"layout": "fsdp2", **job}]):
        assert_follows_pytorch(ranks, data)


def test_a_batch_that_nothing_cures_is_named_and_changes_no_weight(tmp_path):
    data = dataset(12)
    data[7]["x"][0, 0] = torch.nan
    job = {"data": data, "epochs": 1, "batch_size": 2, "micro_batch_size": 1, "precision": "fp16"}
    with pytest.raises(DivergedError, match=r"the loss is not finite in fp32.*indices \[7\]"):
        train(tmp_path / "fail", **job)
    result = train(tmp_path / "skip", recovery={"on_divergence": "skip"}, **job)
    dropped = result.steps.index(None)
    assert 7 in result.rows.pop(dropped)
    del result.steps[dropped]
    assert_follows_pytorch([result], data, precision="fp16")


def test_a_script_that_swallows_a_failure_cannot_finish(tmp_path):
    run, model = Run(steps=3, folder=tmp_path), toy.Model()
    run.restore(model, *toy.optimizer_for(model))
    batches = run.batches(dataset(4))
    with pytest.raises(ZeroDivisionError):
        run.step(next(batches), lambda _: 1 / 0)
    for go_on in (batches.__next__, run.finish):
        with pytest.raises(RuntimeError, match="The run has failed"):
            go_on()


def test_a_batch_cannot_be_stepped_twice(tmp_path):
    run, model = Run(steps=3, folder=tmp_path), toy.Model()
    run.restore(model, *toy.optimizer_for(model))
    batch = next(batches := run.batches(dataset(4)))
    run.step(batch, lambda inputs: toy.loss_of(model, inputs))
    with pytest.raises(SetupError, match="at most once"):
        run.step(batch, lambda inputs: toy.loss_of(model, inputs))
    batches.close()


def test_a_micro_batch_that_would_change_the_batch_is_refused(tmp_path):
    run, model = Run(steps=3, micro_batch_size=2, folder=tmp_path), toy.Model()
    run.restore(model, *toy.optimizer_for(model))
    items = run.follow(torch.utils.data.DataLoader(dataset(4), run.micro_batch_size))
    with pytest.raises(SetupError, match="would change the batch"):
        run.step(next(items), lambda inputs: toy.loss_of(model, inputs))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "exactly one of steps and epochs"),
        ({"steps": 1, "precision": "float16"}, "one of fp32, bf16, fp16"),
        ({"steps": 1, "batch_size": 0}, "batch_size is 0"),
        ({"steps": 1, "checkpoint": {"every": 5}}, "a duration such as"),
        ({"steps": 1, "loss_scale": {"inital": 2}}, "has no 'inital'. It has initial"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(tmp_path, settings, words):
    with pytest.raises(SetupError, match=words):
        Run(folder=tmp_path, **settings)


@pytest.mark.parametrize("length", [{"steps": 5}, {"epochs": 2}])
def test_a_script_whose_batches_have_no_targets_fails_by_name(tmp_path, length):
    data = [row | {"mask": torch.zeros(3)} for row in toy.dataset(12)]
    with pytest.raises(SetupError, match="no targets in 3 batches in a row"):
        toy.train(tmp_path, data=data, batch_size=4, **length)


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    toy.train(tmp_path, steps=1, checkpoint={"keep": 1})
    with pytest.raises(DivergedError, match=r"After step 2, first\.weight is not finite"):
        toy.train(tmp_path, steps=2, checkpoint={"keep": 1}, adam={"rate": float("inf")})
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-1"]


@pytest.mark.parametrize(("extra", "wide_passes"), [({}, [3, 2]), ({"name": "text"}, [5])])
def test_a_wide_run_halves_the_micro_batch_if_its_rows_can_be_told(tmp_path, extra, wide_passes):
    run = Run(folder=tmp_path, steps=1, batch_size=5, precision="fp16", seed=0)
    network, passes = toy.Model(gain=1e6), []
    whole = toy.loss_of(network, torch.utils.data.default_collate(dataset(5))).item()

    def loss(inputs):
        passes.append(len(inputs["x"]))
        return toy.loss_of(network, inputs)

    run.restore(network, *toy.optimizer_for(network))
    for batch in run.batches([row | extra for row in dataset(5)]):
        assert run.step(batch, loss).loss == pytest.approx(whole, rel=1e-5)
    assert passes == [5, *wide_passes]

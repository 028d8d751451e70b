"""A job goes on from any step of another, saved or not."""

import json
from pathlib import Path

import pytest

from tests.e2e import reference
from tests.e2e.apart import assert_same_run
from tests.e2e.service import merged, until

STEPS = 24


@pytest.fixture(scope="module")
def spec(moving_spec):
    changes = {
        "data": {"validation_fraction": 0.05},
        "training": {"steps": STEPS, "evaluate_every": 5},
        "checkpoint": {"every_steps": 8, "keep": 100, "keep_best": 0},
    }
    return merged(moving_spec, changes)


@pytest.fixture(scope="module")
def parent(ballast, spec):
    job = ballast.train(spec)
    assert [each["step"] for each in job.checkpoints()] == [8, 16, 24]
    assert any(job.column("overflows"))
    return job


@pytest.mark.parametrize("step", [0, 3, 8, 13])
def test_with_nothing_changed_it_is_its_parent(parent, step):
    fork = parent.fork(step).wait()
    fork.assert_same_run_as(parent)
    assert fork.evaluations() == parent.evaluations()
    assert fork.attempts("start_step")[0] == step // 8 * 8
    assert fork.show()["lineage"] == [
        {"id": parent.id, "name": parent.show()["name"], "step": step}
    ]
    assert fork.events("WARNING") == []


def test_a_change_begins_after_an_unsaved_step_as_a_resume_from_there_would(ballast, spec, parent):
    change = ("optimizer.learning_rate=1e-2", "training.batch_size=4")
    fork = parent.fork(13, *change).wait()
    saving = ballast.train(merged(spec, {"checkpoint": {"every_steps": 13}}))
    folder = saving.checkpoints()[0]["path"]
    changes = {"optimizer": {"learning_rate": 1e-2}, "training": {"batch_size": 4}}
    resumed = ballast.train(merged(spec, changes | {"checkpoint": {"resume_from": folder}}))
    assert fork.rows() == parent.rows()[:13] + resumed.rows()
    assert fork.state_bytes() == resumed.state_bytes()
    assert ballast.records("compare", parent.id, fork.id)[0]["partings"][0]["step"] == 14
    assert "optimizer.learning_rate 0.003 -> 0.01" in fork.events("SETTINGS_CHANGED")[0]


def test_a_fork_that_ends_at_its_step_makes_that_steps_checkpoint(ballast, spec, parent):
    saving = ballast.train(merged(spec, {"checkpoint": {"every_steps": 13}}))
    refusal = ballast("export", parent.id, ballast.folder / "none", "--step=13", status=2).stderr
    assert f"ballast fork {parent.id} --step 13 --set training.steps=13" in refusal
    folders = parent.fork(13, "training.steps=13").wait().export(), saving.export("--step=13")
    ours, theirs = ((each / "model.safetensors").read_bytes() for each in folders)
    assert ours == theirs


@pytest.mark.service
def test_a_replay_follows_the_parents_own_changes_and_outlives_a_kill(ballast, spec):
    job = ballast.train(merged(spec, {"training": {"steps": 6}, "checkpoint": {"keep": 1}}))
    job.resume("training.steps=100", "optimizer.learning_rate=1e-3", "resources.ranks=1")
    assert [each["step"] for each in job.wait().checkpoints()] == [100]
    fork = job.fork(90)
    fork.attempt(2, step=10).kill(0)
    fork.wait().assert_same_run_as(job)
    assert "CRASH" in fork.causes()


@pytest.mark.service
def test_it_keeps_its_history_and_can_be_forked_when_its_parent_is_gone(ballast, spec, parent):
    doomed = ballast.train(merged(spec, {"name": "doomed"}))
    fork = doomed.fork(20).wait()
    ballast("delete", doomed.id, "--yes")
    assert "doomed" in ballast("show", fork.id).stdout
    assert fork.rows() == parent.rows()
    assert ballast.records("rows", fork.id, "--step=2") == ballast.records(
        "rows", parent.id, "--step=2"
    )
    second = fork.fork(5).wait()
    second.assert_same_run_as(parent)
    assert [each["id"] for each in second.show()["lineage"]] == [fork.id, doomed.id]
    assert (second.export() / "model.safetensors").exists()


@pytest.mark.service
def test_a_parent_keeps_its_files_until_a_waiting_fork_has_taken_them(team, spec, parent):
    job = team.serve().join("a", slots=2).train(spec)
    team.agents["a"].terminate()
    team.agents.pop("a").wait()
    fork = job.fork(20)
    folder = Path(job.show()["folder"])
    team("delete", job.id, "--yes")
    team.join("b", slots=2)
    fork.wait().assert_same_run_as(parent)
    until(lambda: not folder.exists(), "the parent's folder to go")


@pytest.mark.service
def test_it_needs_no_shared_disk(apart, spec, parent):
    laptop = apart().join("a", "b")
    job = laptop.train(laptop.own(spec))
    fork = job.fork(13).wait()
    laptop("delete", job.id, "--yes")
    assert_same_run(fork, parent)
    texts = [
        [row["pieces"] for row in each.ballast.records("rows", each.id)] for each in (fork, parent)
    ]
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--step=25"], "has steps 0 to 24"),
        (["--set=training.seed=5"], "training.seed"),
        (["--step=13", "--set=training.steps=10"], "training.steps"),
        (["--set=optimizer.lr=1"], "learning_rate"),
    ],
)
def test_a_bad_fork_is_refused_at_once(ballast, parent, words, message):
    before = len(ballast.records("jobs"))
    assert message in ballast("fork", parent.id, *words, status=2).stderr
    assert len(ballast.records("jobs")) == before


def test_rows_are_what_the_step_trained_on_with_their_files_and_lines(
    ballast, rows_spec, llama, tmp_path
):
    rows = reference.random_rows(range(5, 15), masked=True)
    files = [reference.write_rows(tmp_path / f"{n}.jsonl", rows[5 * n : 5 * n + 5]) for n in (0, 1)]
    files[1].write_text("\n\n" + files[1].read_text())
    data = {"train": files, "shuffle": True}
    job = ballast.train(
        rows_spec(llama, [], data=data, training={"steps": 5}, optimizer={"learning_rate": 1e-30})
    )
    model = reference.load_model(llama)
    lines = {str(file): file.read_text().splitlines() for file in files}
    for step in job.steps():
        shown = ballast.records("rows", job.id, f"--step={step['step']}")
        batch = [json.loads(lines[row["file"]][int(row["line"]) - 1]) for row in shown]
        assert step["loss"] == pytest.approx(reference.batch_loss(model, batch).item(), rel=1e-5)
    assert f"{shown[0]['file']}:{shown[0]['line']}" in ballast("rows", job.id).stdout
    assert "It is at step 5" in ballast("rows", job.id, "--step=6", status=2).stderr


@pytest.mark.service
def test_rows_show_text_and_mark_the_targets(ballast, text_spec, tmp_path):
    pairs = [{"prompt": "Grüße?", "completion": "<b>Ja\x1b[0m"}]
    data = {"train": reference.write_rows(tmp_path / "pairs.jsonl", pairs)}
    job = ballast.train(text_spec(data=data, resources={"ranks": 1}, training={"steps": 1}))
    [row] = ballast.records("rows", job.id)
    assert [(piece["text"], piece["target"]) for piece in row["pieces"]] == [
        ("User:\nGrüße?\n\nAssistant:\n", False),
        ("<b>Ja\x1b[0m\n\n", True),
    ]
    assert "\x1b" not in ballast("rows", job.id).stdout
    assert "submitter" in ballast("rows", job.id, env=ballast.as_role("reader"), status=2).stderr

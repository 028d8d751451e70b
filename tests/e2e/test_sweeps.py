"""Trials from one file: halving, shared steps, and a server that dies."""

from pathlib import Path

import pytest

from tests.e2e.service import Job, merged, until

RATES = [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 3e-2, 1e-1, 3e-1]


@pytest.fixture(scope="module")
def spec(text_spec):
    return text_spec(
        resources={"ranks": 1, "threads_per_rank": 1},
        data={"validation_fraction": 0.05, "sequence_length": 64},
        training={"steps": 45, "batch_size": 8, "precision": "fp32"},
    )


def sweep(ballast, spec, **section):
    return ballast.records("sweep", ballast.write(spec | {"sweep": section}))[0]


def jobs_of(ballast, result, field):
    return {t["settings"][field]: Job(ballast, t["job_id"]) for t in result["trials"]}


def steps_made(jobs):
    """By their attempts, so a step that was made twice counts twice."""
    attempts = [attempt for job in jobs for attempt in job.show()["attempts"]]
    return sum(each["end_step"] - each["start_step"] for each in attempts)


def test_halving_finds_the_grids_winner_in_two_fifths_of_its_steps(ballast, spec):
    grid = {"optimizer.learning_rate": RATES}
    results = [sweep(ballast, spec, grid=grid), sweep(ballast, spec, grid=grid, halving={})]
    full, halved = (jobs_of(ballast, each, "optimizer.learning_rate") for each in results)
    losses = {rate: job.show()["results"]["validation_loss"] for rate, job in full.items()}
    winner = min(losses, key=losses.get)
    assert [each["best_job_id"] for each in results] == [full[winner].id, halved[winner].id]
    assert steps_made(full.values()) == 9 * 45
    assert steps_made(halved.values()) == 105
    assert [trial["step"] for trial in results[1]["trials"]] == [45, 15, 15, *[5] * 6]
    assert halved[winner].state_bytes() == full[winner].state_bytes()
    assert halved[winner].column("loss") == full[winner].column("loss")

    rate, loser = list(halved.items())[-1]
    assert loser.show()["state"] == "PAUSED"
    loser.resume()
    assert loser.wait().state_bytes() == full[rate].state_bytes()
    table = ballast("show", results[1]["id"]).stdout
    assert "PAUSED after round 2" in table
    assert halved[winner].id in table.splitlines()[-1]


def test_decay_lengths_share_the_steps_before_them_and_equal_separate_runs(
    ballast, spec, moving_spec
):
    spec = merged(moving_spec, {key: spec[key] for key in ("resources", "data")})
    spec = merged(
        spec,
        {
            "training": {"steps": 60},
            "optimizer": {"schedule": "warmup_stable_decay"},
            "checkpoint": {"every_steps": None},
        },
    )
    field = "optimizer.decay_steps"
    trials = jobs_of(ballast, sweep(ballast, spec, grid={field: [6, 12, 3, 18]}), field)
    assert steps_made(trials.values()) == 93
    separate = {
        n: ballast.submit(merged(spec, {"optimizer": {"decay_steps": int(n)}})) for n in trials
    }
    for length, trial in trials.items():
        trial.assert_same_run_as(separate[length].wait())
    assert len({job.state_bytes()[0] for job in trials.values()}) == 4


@pytest.mark.service
def test_a_sweep_outlives_its_server_and_prepares_once(team, spec):
    section = {"grid": {"optimizer.learning_rate": [1e-5, 1e-4, 3e-3]}, "halving": {}}
    file = team.serve().write(merged(spec, {"name": "rates", "sweep": section}))
    sweep_id = team("sweep", file, "--detach").stdout.strip()
    team.join("a")
    for steps in (1, 16):
        until(
            lambda n=steps: sum(t["step"] for t in team.records("show", "rates")[0]["trials"]) >= n,
            "steps",
        )
        team.process.kill()
        team.process.wait()
        team.serve()
    [result] = team.records("wait", sweep_id)
    assert [(t["settings"]["optimizer.learning_rate"], t["step"]) for t in result["trials"]] == [
        ("0.003", 45),
        ("0.0001", 15),
        ("1e-05", 15),
    ]
    folders = [Path(job["folder"]) for job in team.records("jobs", "--sweep=rates")]
    assert len({next(folder.rglob("tokens.ids")).stat().st_ino for folder in folders}) == 1


def test_random_draws_repeat_and_a_failed_trial_loses(ballast, spec):
    section = {
        "random": {
            "optimizer.learning_rate": {"min": 1e-4, "max": 1e-2, "log": True},
            "training.batch_size": {"min": 2, "max": 4},
        },
        "grid": {"resources.memory_per_rank": ["1GiB", "1MiB"]},
        "trials": 2,
        "metric": "token_accuracy",
    }
    first, second = (
        sweep(ballast, merged(spec, {"training": {"steps": 3}}), **section) for _ in "ab"
    )
    for key in ("settings", "value"):
        assert [t.get(key) for t in first["trials"]] == [t.get(key) for t in second["trials"]]
    assert [t["state"] for t in first["trials"]] == ["SUCCEEDED"] * 2 + ["FAILED"] * 2
    assert first["trials"][0]["value"] >= first["trials"][1]["value"]
    rates = {float(t["settings"]["optimizer.learning_rate"]) for t in first["trials"]}
    assert len(rates) == 2
    assert all(1e-4 <= rate <= 1e-2 for rate in rates)


def test_a_script_is_swept_over_its_environment(ballast, scripts):
    spec = scripts("""
        link = Link()
        link.begin()
        row = {"logged": {"reward": -abs(int(os.environ["X"]) - 2)}}
        link.say(progress={"state": {"step": 1}, "step": row})
    """)
    result = sweep(ballast, spec, grid={"env.X": [1, 2, 3]}, metric="logged.reward", goal="max")
    assert result["trials"][0]["settings"] == {"env.X": "2"}


def test_cancel_and_delete_take_a_whole_sweep(ballast, spec):
    endless = merged(
        spec, {"training": {"steps": 10**6}, "sweep": {"grid": {"training.seed": [1, 2]}}}
    )
    sweep_id = ballast("sweep", ballast.write(endless), "-d").stdout.strip()
    ballast("cancel", sweep_id)
    assert [job["state"] for job in ballast.records("jobs", f"--sweep={sweep_id}")] == [
        "CANCELLED"
    ] * 2
    assert "no best job" in ballast("wait", sweep_id, status=1).stderr
    ballast("delete", sweep_id, "--yes")
    assert sweep_id not in ballast("sweeps").stdout


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"grid": {"optimizer.lr": [1, 2]}}, "learning_rate"),
        ({"grid": {"optimizer.learning_rate": [1e-3, -1]}}, "optimizer.learning_rate"),
        ({"grid": {"training.seed": list(range(300))}}, "past the limit of 256"),
        ({"random": {"training.seed": {"min": 1, "max": 9}}}, "sweep.trials"),
        ({"grid": {"training.seed": [1]}, "metric": "val_loss"}, "validation_loss"),
        ({"grid": {"data.validation_fraction": [None]}}, "needs data.validation"),
    ],
)
def test_a_bad_sweep_starts_no_trial(ballast, spec, section, message):
    before = len(ballast.records("jobs"))
    assert message in ballast("sweep", ballast.write(spec | {"sweep": section}), status=2).stderr
    assert len(ballast.records("jobs")) == before


def test_a_sweep_and_a_job_are_not_taken_for_each_other(ballast, spec):
    file = ballast.write(spec | {"sweep": {"grid": {"training.seed": [1, 2]}}})
    assert "ballast sweep" in ballast("submit", file, status=2).stderr
    assert "`sweep` section" in ballast("sweep", ballast.write(spec), status=2).stderr

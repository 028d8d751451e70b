"""Runs are found by name, label and result, and put side by side."""

import csv
import io

import pytest

from tests.e2e.service import Ballast, merged

pytestmark = pytest.mark.service

AWKWARD = "=1+1, \"x' OR 1=1 --"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    made = Ballast(tmp_path_factory.mktemp("finding")).up()
    yield made
    made.close()


@pytest.fixture(scope="module")
def runs(service, text_spec):
    """By name: two that differ in their rates, and one with no validation."""
    spec = text_spec(
        resources={"ranks": 1}, training={"steps": 25, "batch_size": 4, "precision": "fp32"}
    )
    held = {"data": {"validation_fraction": 0.05}}
    changes = {
        "slow": held
        | {"labels": {"team": "a", "note": AWKWARD}, "optimizer": {"learning_rate": 1e-5}},
        "fast": held | {"labels": {"team": "a", "size": 10}},
        "blind": {"labels": {"team": "b"}},
    }
    jobs = {
        name: service.submit(merged(spec, each | {"name": name})) for name, each in changes.items()
    }
    return {name: job.wait() for name, job in jobs.items()}


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        (["--label=team=a"], ["fast", "slow"]),
        (["--label=team=a", "--label=size"], ["fast"]),
        ([f"--label=note={AWKWARD}"], ["slow"]),
        (["--label=team=%"], []),
        (["--sort=validation_loss"], ["fast", "slow", "blind"]),
        (["--sort=-validation_loss"], ["slow", "fast", "blind"]),
        (["--sort=name"], ["blind", "fast", "slow"]),
        (["--sort=-labels.team", "--limit=1"], ["blind"]),
        (["--where=validation_loss<4.5"], ["fast"]),
        (["--where", "loss < 4.5", "--where=step=25", "--label=team=b"], ["blind"]),
    ],
)
def test_jobs_are_filtered_and_sorted(service, runs, flags, names):
    assert [job["id"] for job in service.records("jobs", *flags)] == [runs[n].id for n in names]


@pytest.mark.parametrize(
    "flag", ["--sort=val_loss", "--where=val_loss<1", "--where=validation_loss"]
)
def test_a_wrong_result_is_answered_with_the_right_one(service, flag):
    assert "validation_loss" in service("jobs", flag, status=2).stderr


def test_lists_and_last_lines_lead_with_validation_and_a_mean_loss(service, runs):
    job = runs["fast"]
    results, evaluations = job.show()["results"], job.evaluations()
    assert [each["step"] for each in evaluations] == [0, *range(3, 25, 3), 25]
    assert results["baseline_validation_loss"] == evaluations[0]["loss"]
    assert results["validation_loss"] == evaluations[-1]["loss"]
    assert results["best_validation_loss"] == min(each["loss"] for each in evaluations[1:])
    assert results["loss"] == pytest.approx(sum(job.column("loss")[-20:]) / 20)
    [line] = [each for each in service("jobs").stdout.splitlines() if job.id in each]
    for text in (line, service("watch", job.id).stdout.split("SUCCEEDED")[-1]):
        assert text.index(f"{results['validation_loss']:.4f}") < text.index(
            f"{results['loss']:.4f}"
        )


def test_labels_change_in_any_state(service, runs):
    service("label", "blind", "kept=yes", "also=this")
    service("label", "blind", "--remove=also")
    assert runs["blind"].show()["spec"]["labels"] == {"team": "b", "kept": "yes"}
    assert [job["name"] for job in service.records("jobs", "--label=kept")] == ["blind"]
    assert "NAME=VALUE" in service("label", "blind", "kept", status=2).stderr


def test_compare_has_differences_results_and_where_runs_part(service, runs):
    slow, fast, _ = runs.values()
    [comparison] = service.records("compare", "slow", "fast")
    differences = {each["field"]: each["values"] for each in comparison["differences"]}
    assert differences["optimizer.learning_rate"] == ["1e-05", "0.003"]
    assert "training.steps" not in differences
    assert f"{slow.id} and {fast.id} part at step 1." in service("compare", "slow", "fast").stdout
    table = {
        line[0]: line[1:]
        for line in csv.reader(io.StringIO(service("compare", "slow", "fast", "--csv").stdout))
    }
    assert list(map(float, table["validation_loss"])) == [
        job["results"]["validation_loss"] for job in comparison["jobs"]
    ]
    assert table["labels.note"] == ["'" + AWKWARD, ""]
    assert table[f"parts_from.{slow.id}"] == ["", "1"]
    assert "2 to 16" in service("compare", "slow", status=2).stderr


def test_a_name_or_the_start_of_an_id_works_until_it_is_ambiguous(ballast, text_spec):
    spec = text_spec(name="a/twin of ours", resources={"ranks": 1}, training={"steps": 2})
    first = ballast.train(spec)
    for name in ("a/twin of ours", first.id[:-1], first.id.removeprefix("job-")):
        assert ballast.records("steps", name) == first.steps()
    second = ballast.train(spec)
    refusal = ballast("delete", "a/twin of ours", "--yes", status=2).stderr
    assert first.id in refusal
    assert second.id in refusal
    assert "are the same up to step 2" in ballast("compare", first.id, second.id).stdout

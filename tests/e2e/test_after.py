"""One job starts when another has succeeded."""

import pytest

from tests.e2e import reference
from tests.e2e.service import merged

ROWS = reference.random_rows([12] * 8)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_job_waits_for_another_and_starts_from_its_model(ballast, rows_spec, llama, lora):
    spec = rows_spec(llama, ROWS, model={"lora": lora}, training={"steps": 10**6})
    first = ballast.submit(spec)
    second = ballast.submit(
        merged(
            spec, {"model": {"path": None, "lora": None, "job": first.id}, "training": {"steps": 2}}
        )
    )
    first.pause_after(5)
    assert (second.show()["state"], second.show()["state_reason"]) == (
        "QUEUED",
        f"Waiting for {first.id} to succeed.",
    )
    first.resume(f"training.steps={first.show()['step'] + 1}")
    model = reference.load_model(first.wait().export(*(["--merge"] if lora else [])))
    reference.assert_follows(second.wait(), reference.train(model, ROWS, 4, 2))
    ballast("delete", first.id, "--yes")
    reference.assert_same_weights(reference.load_model(second.export()), model)


@pytest.mark.service
def test_it_reads_what_the_first_wrote_and_fails_if_that_does(ballast, scripts, rows_spec, llama):
    spec = rows_spec(llama, ROWS, training={"steps": 1})
    rows, later = spec["data"]["train"], scripts.folder / "later.jsonl"
    code = f"hear('go'); assert os.path.exists('fine'); os.link('{rows}', 'later.jsonl')"
    first = ballast.submit(scripts(code, name="makes the data", recovery={"max_restarts": 0}))
    second = ballast.submit(merged(spec, {"after": "makes the data", "data": {"train": later}}))
    scripts.tell("go")
    assert f"after {first.id}, which is FAILED" in second.failure()
    assert "FAILED" in ballast("submit", ballast.write(spec | {"after": first.id}), status=2).stderr
    scripts.tell("fine")
    first.resume()
    second.resume()
    assert second.wait().show()["step"] == 1
    assert "after:" in ballast("submit", ballast.write(spec | {"after": "nobody"}), status=2).stderr


def test_it_fails_if_the_first_is_cancelled(ballast, scripts):
    first = ballast.submit(scripts("hear('go')"))
    second = ballast.submit(scripts("pass", after=first.id))
    ballast("cancel", first.id)
    assert f"after {first.id}, which is CANCELLED" in second.failure()

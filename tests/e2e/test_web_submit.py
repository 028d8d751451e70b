"""A day's work on the page alone: submitting, sweeping, stopping, resuming and exporting."""

import hashlib
import json
import random
import shutil

import pytest

from tests.e2e import reference
from tests.e2e.exports import assert_same_folders, unpack
from tests.e2e.page import HOSTILE, assert_clean, export_on_page, open_form, origin, retype, visit
from tests.e2e.service import Job, until

RATES = """\
# Grüße
model: {path: base, lora: {rank: 2}}
data: {train: "rows [old]/**/*.jsonl", validation: held-out.jsonl}
resources: {ranks: 1, device: cpu}
training: {steps: 6, batch_size: 2, precision: fp32}
sweep:
  grid: {optimizer.learning_rate: [1e-5, 1e-3, 1e-2]}
  halving: {}
"""
ENDLESS = "{command: [sleep, '600'], resources: {device: cpu}%s}"


@pytest.fixture
def project(tmp_path, llama):
    folder = tmp_path / "project"
    shutil.copytree(llama, folder / "base")
    (deep := folder / "rows [old]" / "deep").mkdir(parents=True)
    for number, file in enumerate([deep / "é.jsonl", deep / "z.jsonl", folder / "held-out.jsonl"]):
        reference.write_rows(file, reference.random_rows([9 + number] * 4))
    return folder


def submit(tab, kind="jobs"):
    """Returns the id that the page goes on to."""
    tab.click(".submit button")

    def outcome():
        assert not any(tab.texts(".submit .refusal"))
        return tab.evaluate("location.hash").partition(f"#/{kind}/")[2]

    return until(outcome, "the submission", 0.05)


def refusal_of(tab):
    tab.click(".submit button")
    return until(lambda: "".join(tab.texts(".submit .refusal")), "a refusal", 0.05)


def open_job_file(tab, file):
    retype(tab, "[name=text]", "?")
    tab.choose_files("[name=job]", file)
    until(lambda: tab.each("[name=text]", "node.value") != ["?"], "the file's text")


def is_stored(ballast, content):
    return (ballast.home / "jobs/chunks" / hashlib.sha256(content).hexdigest()).exists()


def test_a_sweep_goes_from_a_folder_to_a_downloaded_model_as_on_the_command_line(
    tab, ballast, project, tmp_path
):
    # As Windows PowerShell saves it.
    (file := project / "rates.yaml").write_text(RATES, encoding="utf-16", newline="\r\n")
    large = random.Random(1).randbytes(17 << 20)
    (project / "base/large.txt").write_bytes(large)
    (project / "base/empty.txt").touch()
    unneeded = ["private.txt", "rows [old]/.hidden.jsonl", "base/pytorch_model.bin"]
    for name in unneeded:
        (project / name).write_text(f"not for the server: {name}")
    expected = ballast.records("sweep", file, "--set=name=typed")[0]
    best = Job(ballast, expected["best_job_id"]).export("--merge", "--best")

    visit(tab, ballast, "submit")
    open_job_file(tab, file)
    assert tab.each("[name=text]", "node.value") == [RATES]
    tab.choose_files("[name=tree]", project)
    sweep_id = submit(tab, "sweeps")
    assert is_stored(ballast, large[16 << 20 :])
    assert not any(is_stored(ballast, (project / name).read_bytes()) for name in unneeded)
    project.rename(tmp_path / "gone")
    tab.wait_for(".trials", "Best")
    [ours] = ballast.records("show", sweep_id)
    assert ours["name"] == "rates"
    for one, other in zip(ours["trials"], expected["trials"], strict=True):
        Job(ballast, one["job_id"]).assert_same_run_as(Job(ballast, other["job_id"]))

    tab.click(".trials a")
    export_on_page(tab, step="best", kind="merge")
    archive = tab.download(".exports .download", tmp_path / "downloads")
    assert_same_folders(unpack(archive), best)
    card = tab.download(".exports div + div > .download", tmp_path / "cards")
    assert ours["best_job_id"] in card.read_text()
    tab.click(".exports .delete")
    until(lambda: not tab.texts(".exports table"), "the export to go")

    loser = Job(ballast, ours["trials"][-1]["job_id"])
    tab.open(f"{origin(ballast)}#/jobs/{loser.id}")
    tab.wait_for(".headline", "Paused")
    open_form(tab, "Resume")
    retype(tab, ".resume textarea", "training.steps=7")
    tab.click(".resume button")
    tab.wait_for(".headline", "Succeeded")
    assert loser.show()["step"] == 7
    assert_clean(tab, ballast)


def test_a_job_takes_loose_files_and_waits_for_another(tab, ballast, project, llama, scripts):
    before = ballast.submit(scripts("hear('go')"))
    spec = {
        "name": HOSTILE,
        "model": {"path": str(llama)},
        "data": {"train": "held-out.jsonl"},
        "resources": {"ranks": 1, "device": "cpu"},
        "training": {"steps": 2, "batch_size": 2},
    }
    visit(tab, ballast, "submit")
    tab.type("[name=text]", json.dumps(spec))
    tab.type("[name=overrides]", f"after={before.id}")
    tab.choose_files("[name=files]", project / "held-out.jsonl")
    job = Job(ballast, submit(tab))
    assert before.id in tab.wait_for(".headline", HOSTILE)
    scripts.tell("go")
    spec["data"]["train"] = project / "held-out.jsonl"
    job.wait().assert_same_run_as(ballast.train(spec))
    assert_clean(tab, ballast)


def test_what_cannot_run_is_refused_with_its_cause_and_what_was_typed_stays(tab, ballast, project):
    before = ballast.records("jobs")
    visit(tab, ballast, "submit")
    tab.choose_files("[name=tree]", project)
    start = "model: {path: base}\ntraining: {steps: 1}\n"
    for text, refusal in [
        (start + "optimiser: {}", "job.yaml:3: optimiser is not a field"),
        (start + "data: {train: held-out.jsonl, sequence_length: -1}", "job.yaml:3: data.seq"),
        (start + "data: {train: '*.csv'}", "data.train: no chosen file matches *.csv"),
        (start + "data: {train: ../held-out.jsonl}", "data.train leads out of the chosen folder"),
        (start + "data: {train: ~/rows.jsonl}", "does not know your home folder"),
        (start + "data: {train: held-out.jsonl}\nsweep: {grid: {lr: [1]}}", "job.yaml:4"),
        ("command: [hostname]", "the page uploads no code"),
    ]:
        retype(tab, "[name=text]", text)
        assert refusal in refusal_of(tab)
        assert tab.each("[name=text]", "node.value") == [text]
    (project / "rows [old]/deep/z.jsonl").unlink()
    retype(tab, "[name=text]", start + "data: {train: '**/*.jsonl'}")
    assert "z.jsonl has changed, or cannot be read" in refusal_of(tab)
    tab.type("[name=folder]", "relative")
    assert "must be an absolute path" in refusal_of(tab)

    retype(tab, "[name=folder]", str(project))
    (file := project / "latin.yaml").write_text("name: Grüße\n", encoding="latin-1")
    open_job_file(tab, file)
    assert refusal_of(tab) in ballast("submit", file.name, cwd=project, status=2).stderr
    assert ballast.records("jobs") == before


def test_a_folder_on_the_nodes_wins_over_a_hub_name(tab, ballast, project, scripts):
    blocker = ballast.submit(scripts("forever()"))  # So that the hub is never asked.
    visit(tab, ballast, "submit")
    tab.type("[name=text]", RATES.partition("sweep:")[0])
    tab.type("[name=overrides]", "data.tokenizer=not/here\nafter=" + blocker.id)
    tab.type("[name=folder]", str(project))
    spec = Job(ballast, submit(tab)).show()["spec"]
    assert (spec["model"]["path"], spec["data"]["tokenizer"]) == (str(project / "base"), "not/here")
    ballast("cancel", blocker.id)


def test_commands_run_in_a_folder_on_the_nodes_and_can_be_stopped(tab, ballast, tmp_path):
    visit(tab, ballast, "submit")
    tab.type("[name=text]", ENDLESS % "")
    tab.type("[name=folder]", str(tmp_path))
    job = Job(ballast, submit(tab))
    assert job.show()["spec"]["workdir"] == str(tmp_path)
    for button, state in [("Pause", "Paused"), ("Cancel", "Cancelled")]:
        tab.wait_for(".headline", "Running")
        tab.click(f".actions [name={button}]")
        tab.wait_for(".headline", state)
        assert tab.texts(".actions") == []
        if button == "Pause":
            job.resume()

    tab.click("#menu [href='#/submit']")
    tab.type("[name=text]", ENDLESS % ", sweep: {grid: {env.A: [a, b]}, metric: step}")
    tab.type("[name=folder]", str(tmp_path))
    sweep_id = submit(tab, "sweeps")
    for answer in ("false", "true"):
        assert "end_time" not in ballast.records("show", sweep_id)[0]
        tab.evaluate(f"window.confirm = () => {answer}")
        tab.click(".actions [name=Cancel]")
    until(lambda: tab.wait_for(".trials").count("Cancelled") == 2, "the trials to end")
    assert_clean(tab, ballast)

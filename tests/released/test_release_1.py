"""What the first release stored opens whole, from another place, and goes on as it would have."""

import json
import stat
import tarfile
from pathlib import Path

import pytest

from tests.e2e import reference
from tests.e2e.service import Job, merged
from tests.e2e.team import Team
from tests.released.make import history, outcome, processor, specs


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    team = Team(tmp_path_factory.mktemp("released"))
    with tarfile.open(Path(__file__).with_name("release-1.tar.xz")) as archive:
        archive.extractall(team.folder, filter="data")
    team.facts = json.loads((team.folder / "facts.json").read_text())
    yield team.serve().join("node", 2, flags=["--allow-commands"])
    team.close()


NEW_FIELDS = {"logged": {}, "tokens": "0", "rows_seen": "0", "rows": 0, "evaluation_seconds": 0}
# As CHANGELOG.md has them. A stored job needs neither.
OLD_DEFAULTS = {
    "full": {"training": {"evaluate_every": 0}},
    "lora": {"model": {"lora": {"alpha": 16}}},
}


def assert_goes_on_as_released(team, job, expected):
    """To the bit on the kind of processor that the release ran on, and elsewhere to rounding."""
    found = outcome(job.wait())
    found["rows"] = [{k: v for k, v in row.items() if k not in NEW_FIELDS} for row in found["rows"]]
    rows = expected["rows"][-len(found["rows"]) :]
    assert job.column("loss") == pytest.approx([row["loss"] for row in rows], rel=2e-3)
    if processor() == team.facts["processor"]:
        assert found == expected | {"rows": rows}


@pytest.mark.parametrize("name", ["full", "lora", "script"])
def test_a_job_has_its_whole_history_and_resumes_to_the_same_bits(upgraded, name):
    facts = upgraded.facts["jobs"][name]
    job, before = Job(upgraded, facts["id"]), facts["history"]
    now = history(job)
    assert (now["steps"], now["events"][:-1]) == (
        [step | NEW_FIELDS for step in before["steps"]],
        before["events"],
    )
    assert "Its folder has moved" in now["events"][-1]["message"]
    [checkpoint] = now["checkpoints"]
    assert [checkpoint | {"path": ""}] == [
        each | {"path": "", "pinned": False} for each in before["checkpoints"]
    ]

    brought_in = {"training": {"steps": 8}, "checkpoint": {"resume_from": checkpoint["path"]}}
    spec = merged(specs(upgraded.storage)[name], OLD_DEFAULTS.get(name, {}))
    new = upgraded.submit(merged(spec, brought_in))
    assert_goes_on_as_released(upgraded, new, facts["outcome"])
    if name != "script":
        reference.load_model(job.export(*["--merge"] * (name == "lora")))
    job.resume("training.steps=8")
    assert_goes_on_as_released(upgraded, job, facts["outcome"])


def test_the_upgrade_keeps_a_copy_of_the_database_and_makes_all_private(upgraded):
    assert (upgraded.home / "ballast.db.v1.backup").exists()
    paths = [*upgraded.home.glob("ballast.db*"), *upgraded.storage.glob("job-*")]
    assert not [path for path in paths if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)]

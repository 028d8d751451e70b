"""The Python client reads a job as the command line does: the same spec, or the same refusal."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from ballast import Client, InvalidArgumentError
from ballast._messages import message_class
from tests.e2e.service import ROOT
from tests.e2e.team import Team

BASE = "model:\n  path: org/name\ndata:\n  train: rows.jsonl\ntraining:\n  steps: 10\n"
AS_DICT = {"model": {"path": "m"}, "data": {"train": "t"}, "training": {"steps": 1}}
ACCEPTED = [
    *(f"{BASE}optimizer: {{learning_rate: {r}}}" for r in ["2e-5", ".00002", "'2E-05'", "+2e-5"]),
    *(f"{BASE}  batch_size: {size}" for size in ["1e3", "1_000", "1000.0", "01000", "\t8\t# x"]),
    *(f"{BASE}  deterministic: {word}" for word in ["yes", "Off", "TRUE", "n", "'true'"]),
    *(f"{BASE}name: {name}" for name in ["no", "007", "1:30", "'null'", "~", "é 🚀", "2026-01-31"]),
    "\ufeff" + BASE.replace("\n", "\r\n"),
    BASE.replace("\n", "\r"),
    BASE.encode("utf-16").decode(errors="surrogateescape"),
    f"---\n{BASE}\t\n\n---\n",
    f"{BASE}  epochs: null\n  seed:\noptimizer:\n",
    f"{BASE}  seed: &n 3\npriority: *n\nresources: {{memory_per_rank: 1.5GiB}}",
    f"{BASE}checkpoint: {{every: 1h30m, resume_from: ../old/step-5/}}",
    f"# caf\udce9\n{BASE}",
    BASE.replace("org/name", "org/name\n  lora: {}"),
    BASE.replace("org/name", "./org/name\n  lora: {targets: q_proj}"),
    BASE.replace("org/name", "here\n  adapter: ~/adapter"),
    BASE.replace("rows.jsonl", "[../a/*.txt, /b//c.txt, ~/d.txt]\n  tokenizer: bytes"),
    BASE.replace("rows.jsonl", "t\n  template: chat.jinja\n  columns: {prompt: 1, completion: no}"),
    json.dumps(AS_DICT | {"name": "🚀 \\ud83d é"}, indent="\t"),
    "command: [python, train.py, --lr, 1e-4, 010, '', yes]\nenv: {A: 1.10, B: 'x y', C: ''}",
    "command: [./run.sh]\nworkdir: here/",
    "command: train",
]
REFUSED = [
    *(f"{BASE}  batch_size: {size}" for size in ["1.5", "1.000", "1,000", "3000000000", "[4]"]),
    *(f"{BASE}optimizer: {{epsilon: {number}}}" for number in [".nan", "inf", "'0,5'", "١"]),  # noqa: RUF001
    *(f"{BASE}{more}" for more in ["  batchsize: 4", "  learning_rate: 1", "  steps: 5", "zzz: 1"]),
    *(f"{BASE}{more}" for more in ["\n  batch_size: 0", "  deterministic: maybe", "\tseed: 1"]),
    *(f"{BASE}{more}" for more in ["optimizer: adamw", "name: caf\udce9", "name:\xa0x", "```"]),
    *(f"{BASE}{more}" for more in ["---\nname: b", 'name: "a\\0"', "checkpoint: {every: 10}"]),
    f"{BASE}resources:\n  memory_per_rank: 512",
    BASE.replace("  steps: 10\n", ""),
    BASE.replace("rows.jsonl", "[a, null]"),
    "# Nothing yet.\n",
    "- a list",
    "command: python train.py",
    "command: [a]\nenv: {A: 1, A: 2}",
    "command: [a]\nenv:\n  A: 1\n  RANK: 2",
    "command: [a, {b: c}]",
    "command: [a]\nenv: {A: null}",
    f"{BASE}command: [a]",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With no agent, so that jobs stay queued."""
    team = Team(tmp_path_factory.mktemp("server")).serve()
    # A command's folder is uploaded, so it must not hold the database, which keeps changing.
    team.folder = tmp_path_factory.mktemp("specs")
    # A folder wins over a hub name, though not over the tokenizer `bytes`.
    for name in ("here", "bytes"):
        (team.folder / name).mkdir()
    yield team
    team.close()


@pytest.fixture(scope="module")
def client(server):
    with Client(server.env["BALLAST_SERVER"], token=server.env["BALLAST_TOKEN"]) as connected:
        yield connected


def outcome(server, client, path, overrides=None):
    """The spec or the message, on which the two agree."""
    flags = [f"--set={field}={json.dumps(value)}" for field, value in (overrides or {}).items()]
    result = server("submit", path, *flags, status=None)
    refusal = "\n".join(line.removeprefix("--set: ") for line in result.stderr.strip().split("\n"))
    theirs = refusal if result.returncode else client.job(result.stdout.strip()).spec
    try:
        mine = client.submit(path, overrides=overrides).spec
    except InvalidArgumentError as error:
        mine = str(error)
    assert mine == theirs
    return mine


def write(server, text):
    path = server.folder / "my job.yaml"
    path.write_bytes(text.encode(errors="surrogateescape"))
    return path


@pytest.mark.parametrize("text", ACCEPTED, ids=range(len(ACCEPTED)))
def test_a_file_gives_the_same_spec(server, client, text):
    assert isinstance(outcome(server, client, write(server, text)), dict)


@pytest.mark.parametrize("text", REFUSED, ids=range(len(REFUSED)))
def test_a_mistake_gives_the_same_message(server, client, text):
    assert "my job.yaml" in outcome(server, client, write(server, text))


def test_the_examples_give_the_same_specs_and_those_can_be_submitted(server, client):
    for path in (ROOT / "examples").rglob("*.yaml"):
        spec = outcome(server, client, path)
        assert client.submit(spec).spec == spec


def text_fields(section):
    for field in section.fields:
        if field.type == field.TYPE_STRING:
            yield field.name
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            yield from (f"{field.name}.{name}" for name in text_fields(field.message_type))


def test_any_field_that_one_takes_for_a_path_the_other_does(server, client, monkeypatch):
    monkeypatch.chdir(server.folder / "here")
    for text in (BASE, "command: [a]"):
        for field in text_fields(message_class("JobSpec").DESCRIPTOR):
            outcome(server, client, write(server, text), {field: "./some.where"})


def test_a_command_starts_in_its_files_folder_whatever_set_it(server, client, monkeypatch):
    monkeypatch.chdir(server.folder / "here")
    for text, overrides in [
        ("name: a", {"command": ["a"]}),
        ("command: [a]\nworkdir: here", {"workdir": None}),
    ]:
        spec = outcome(server, client, write(server, text), overrides)
        assert spec["workdir"] == str(server.folder)


def test_an_override_sets_or_removes_one_variable(server, client):
    path = write(server, "command: [a]\nenv: {A: 1, B: 2, C: 3}")
    overrides = {"env.A": None, "env.B": "null", "env.ABSENT": None}
    assert outcome(server, client, path, overrides)["env"] == {"B": "null", "C": "3"}


def test_overrides_replace_clear_and_keep_their_neighbours(server, client, monkeypatch):
    monkeypatch.chdir(server.folder / "here")
    overrides = {
        "training.steps": None,
        "training": {"epochs": 2},
        "optimizer.betas": [0.3, 0.4],
        "data.validation": "*.txt",
        "model.lora.rank": 4,
    }
    path = write(server, f"{BASE}  seed: 3\noptimizer: {{betas: [0.1, 0.2]}}")
    spec = outcome(server, client, Path("..") / path.name, overrides)
    assert spec["training"]["seed"] == 3
    assert spec["data"]["train"] == [str(server.folder / "rows.jsonl")]
    assert spec["data"]["validation"] == [str(server.folder / "here/*.txt")]


def test_a_dict_takes_python_values_and_starts_here(server, client, monkeypatch):
    monkeypatch.chdir(server.folder)
    spec = client.submit(
        {
            "name": "null",
            "model": {"path": Path("here"), "lora": None},
            "data": {"train": (Path("a"), "b"), "shuffle": np.False_},
            "training": {"steps": np.int64(3), "batch_size": 1e3},
            "optimizer": {"learning_rate": np.float32(0.5)},
        }
    ).spec
    assert spec["name"] == "null"
    assert spec["model"] == {"path": str(server.folder / "here"), "init": "pretrained"}
    assert spec["data"]["train"] == [str(server.folder / name) for name in "ab"]
    assert spec["data"]["shuffle"] is False
    assert (spec["training"]["steps"], spec["training"]["batch_size"]) == (3, 1000)
    assert spec["optimizer"]["learning_rate"] == 0.5

    spec = client.submit({"command": ["python", Path("train.py"), 3], "env": {"N": 1}}).spec
    assert (spec["command"], spec["env"]) == (["python", "train.py", "3"], {"N": "1"})
    assert spec["workdir"] == str(server.folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"training": {"step": 1}}, "training.step is not a field. Did you mean steps?"),
        ({"training": {"steps": True}}, 'training.steps is "true"; it must be a whole number'),
        ({"training": {"steps": 0}}, "training.steps is 0; it must be at least 1."),
        ({"env": {"HF_TOKEN": None}}, "env.HF_TOKEN must be a single value."),
        ({"data": {"train": {"a", "b"}}}, "data.train is of type set"),
    ],
)
def test_a_wrong_dict_is_refused_by_field(client, change, message):
    with pytest.raises(InvalidArgumentError, match=f"^{re.escape(message)}"):
        client.submit(AS_DICT | change)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{BASE}name: [", "not valid YAML"),
        ("[" * 200_000, "nested too deeply"),
        ("model: &a {lora: *a}", "model.lora.lora is not a field"),
        (f"name: &a {'x' * 10**5}\ncommand: [{'*a,' * 30_000}]", "larger than the limit"),
        ('{"name": "a"},', "not valid YAML: stray comma"),
        ("env:\n" + "".join(f" v{n}: 1\n" for n in range(2001)), "limit of 2000 entries"),
        ("#" * 2**20, "larger than the limit of 256.0 KiB"),
    ],
    ids=["syntax", "deep", "cyclic", "aliases", "comma", "entries", "large"],
)
def test_a_file_that_is_no_job_is_refused(server, client, text, message):
    with pytest.raises(InvalidArgumentError, match=message):
        client.submit(write(server, text))

"""Several data sources mixed by weight, and data sets from a hub on loopback."""

import collections
import hashlib
import http.server
import json
import threading
from urllib.parse import unquote, urlparse

import pytest

from tests.e2e import extras, reference
from tests.e2e.service import merged


def pairs(prefix, count, keys=("prompt", "completion")):
    return [
        dict(zip(keys, (f"{prefix} {n}?", f" It is {n * n}."), strict=True)) for n in range(count)
    ]


def as_tokens(rows):
    made = []
    for prompt, completion in (map(str.encode, row.values()) for row in rows):
        made.append(
            {"input_ids": [*prompt, *completion], "labels": [-100] * len(prompt) + [*completion]}
        )
    return made


@pytest.fixture
def model_spec(text_spec, tmp_path):
    model = reference.save_model(tmp_path / "model", eos_token_id=None, bos_token_id=None)
    spec = text_spec(
        model={"path": model, "init": "pretrained"},
        data={"train": None, "template": "none"},
        training={"precision": "fp32", "batch_size": 8},
    )
    return lambda **changes: merged(spec, changes)


def test_sources_mix_by_weight_with_their_own_columns_and_validation_losses(
    ballast, model_spec, tmp_path
):
    held = {"maths": pairs("Square", 5, "qa"), "chat": pairs("Well", 3)}
    train = {"maths": pairs("Sum", 10, "qa"), "chat": pairs("Hello", 200)}
    sources = {
        name: {
            kind: reference.write_rows(tmp_path / f"{name}-{kind}.jsonl", rows[name])
            for kind, rows in (("train", train), ("validation", held))
        }
        for name in held
    }
    sources["maths"] |= {"weight": 3, "columns": {"prompt": "q", "completion": "a"}}
    sources["chat"] |= {"weight": 1}
    spec = model_spec(data={"sources": sources}, training={"steps": 12, "evaluate_every": 0})
    job = ballast.train(spec)
    batches = [ballast.records("rows", job.id, f"--step={step}") for step in range(1, 13)]
    for batch in batches:
        assert collections.Counter(row["source"] for row in batch) == {"maths": 6, "chat": 2}
    drawn = [(row["source"], int(row["line"])) for batch in batches for row in batch]
    maths = [line for source, line in drawn if source == "maths"]
    assert sorted(maths[:10]) == sorted(maths[10:20]) == list(range(1, 11))
    assert maths[:10] != maths[10:20]

    model = reference.load_model(spec["model"]["path"])
    rows = as_tokens(train[source][line - 1] for source, line in drawn)
    reference.assert_follows(job, reference.train(model, rows, 8, 12, 3e-3))
    last = job.evaluations()[-1]
    expected = {
        name: reference.batch_loss(model, as_tokens(rows)).item() for name, rows in held.items()
    }
    assert last["source_losses"] == pytest.approx(expected, rel=1e-4)
    both = reference.batch_loss(model, as_tokens(held["maths"] + held["chat"])).item()
    assert last["loss"] == pytest.approx(both, rel=1e-4)

    cut = ballast.train(merged(spec, {"training": {"steps": 5}}))
    cut.resume("training.steps=12")
    assert cut.wait().state_bytes() == job.state_bytes()


CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/train.jsonl}, {split: test, path: main/test.jsonl}]
- config_name: other
  data_files: [{split: train, path: other/train.jsonl}]
---
"""
OLD, NEW = "a" * 40, "b" * 40


def files_at(commit):
    rows = {
        "main/train": pairs(commit[0], 20, "qa"),
        "main/test": pairs("Test", 4, "qa"),
        "other/train": pairs("Other", 2),
    }
    texts = {
        f"{name}.jsonl": "".join(json.dumps(row) + "\n" for row in each)
        for name, each in rows.items()
    }
    return {name: text.encode() for name, text in (texts | {"README.md": CARD}).items()}


class Hub(http.server.BaseHTTPRequestHandler):
    """As much of the hub's API as `datasets` calls, for the data set org/sums."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        words = unquote(urlparse(self.path).path).removeprefix("/api").split("/")[2:]
        action, revision, *path = words[2:] or ["revision", "main"]
        commit = {"main": NEW, "v1": OLD}.get(revision, revision)
        files, name, body, error = files_at(commit), "/".join(path), None, "EntryNotFound"
        listed = [{"type": "file", "path": n, "size": len(b), "oid": "0"} for n, b in files.items()]
        listed += [{"type": "directory", "path": n, "oid": "0"} for n in ("main", "other")]
        if words[:2] != ["org", "sums"]:
            error = "RepoNotFound"
        elif commit not in (OLD, NEW):
            error = "RevisionNotFound"
        elif action == "resolve":
            body = files.get(name)
        elif action == "revision":
            body = json.dumps(
                {"id": "org/sums", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            ).encode()
        else:
            every = action != "tree" or "recursive=true" in self.path.lower()
            body = json.dumps(
                [each for each in listed if every or each["path"].rpartition("/")[0] == name]
            ).encode()
        self.send_response(404 if body is None else 200)
        headers = (
            {"X-Error-Code": error} if body is None else {"ETag": hashlib.sha1(body).hexdigest()}
        )
        for header in (
            headers | {"X-Repo-Commit": commit, "Content-Length": len(body or "")}
        ).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if body and self.command != "HEAD" else b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(alone):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        alone.env = {name: value for name, value in alone.env.items() if not name.startswith("HF_")}
        alone.env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(alone.folder / "hub"),
        }
        yield alone.up()
        server.shutdown()


@extras.needed
def test_a_hub_data_set_is_read_at_its_revision_and_trains_as_its_rows_do(
    hub, model_spec, tmp_path
):
    columns = {"columns": {"prompt": "q", "completion": "a"}}
    named = columns | {
        "dataset": "org/sums",
        "config": "main",
        "split": "train[:16]",
        "validation_split": "test",
        "revision": "v1",
    }
    job = hub.train(model_spec(data=named))
    files = {"train": pairs("a", 16, "qa"), "validation": pairs("Test", 4, "qa")}
    files = {
        name: reference.write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in files.items()
    }
    job.assert_same_run_as(hub.train(model_spec(data=columns | files)))
    assert job.show()["dataset_revisions"] == {"org/sums": OLD}
    assert hub.records("rows", job.id)[0]["file"] == "org/sums (main, train[:16])"
    assert OLD in (job.export() / "README.md").read_text()
    assert "['main', 'other']" in hub.submit(model_spec(data={"dataset": "org/sums"})).failure()
    assert "org/none" in hub.submit(model_spec(data={"dataset": "org/none"})).failure()

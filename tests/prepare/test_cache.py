"""The cache, and the program as its callers see it."""

import fcntl
import json
import os
import socket
from pathlib import Path

import pytest

from ballast_prepare import build
from ballast_prepare.__main__ import serve


def test_the_same_content_under_another_name_is_a_hit_that_names_the_new_file(job, monkeypatch):
    rows = [{"input_ids": [1, 2]}, {"input_ids": [1]}]
    first = job.plan(job.write("old.jsonl", rows))
    monkeypatch.delattr(build, "build")
    second = job.plan(job.write("new.json", rows))
    assert second["train"] == first["train"]
    assert "new.json:2" in second["warnings"][0]


def test_an_edit_of_the_same_size_and_time_is_a_miss(job):
    path = job.write("a.txt", "before")
    status, first = path.stat(), job.plan(path)
    path.write_text("after!")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert job.train(path).texts() == ["after!"]
    assert job.read(first["train"]).texts() == ["before"]


def test_every_setting_that_changes_tokens_is_in_the_key(job, gpt_like, llama_like):
    path = job.write("a.jsonl", [{"prompt": "a", "completion": b, "other": "c"} for b in "12"])
    changes = [
        {},
        {"sequence_length": 100},
        {"overlap": 1},
        {"template": "none"},
        {"columns": {"prompt": "other"}},
        {"validation_fraction": 0.5},
        {"tokenizer": gpt_like.name_or_path},
        {"tokenizer": llama_like.name_or_path},
    ]
    assert len({job.plan(path, **change)["train"]["path"] for change in changes}) == len(changes)


def test_an_entry_that_lost_part_of_a_file_is_made_again(job):
    path = job.write("a.txt", "abcdef")
    os.truncate(job.plan(path)["train"]["path"] + ".ids", 4)
    assert job.train(path).texts() == ["abcdef"]


def test_a_file_edited_while_it_is_read_is_not_cached(job, monkeypatch, capsys):
    path, original = job.write("a.txt", "before"), build.build

    def edit_then_build(*arguments):
        path.write_text("and after")
        return original(*arguments)

    monkeypatch.setattr(build, "build", edit_then_build)
    with (job.folder / "reports").open("w") as reports:
        assert serve(job.request(path), reports) == 1
    assert "changed while it was being read" in capsys.readouterr().err
    assert not list(job.cache.glob("tokens-*"))


@pytest.fixture
def stuck_run(job):
    """A run in the middle of making an entry, held there by a template that loops."""
    loop = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    rows = job.write("stuck.jsonl", [{"prompt": "a", "completion": "b"}])
    with job.start(rows, template=job.write("t.jinja", loop)) as process:
        try:
            while not list(job.cache.glob("scratch/*/tokens.ids")):
                assert process.poll() is None
            yield process
        finally:
            process.kill()


def test_a_live_runs_files_are_kept_and_a_killed_runs_are_removed(job, stuck_run):
    path = job.write("a.txt", "abc")
    job.plan(path)
    assert list(job.cache.glob("scratch/*/tokens.ids"))
    stuck_run.kill()
    stuck_run.wait()
    job.plan(path)
    assert not list(job.cache.glob("scratch/*"))
    assert len(list(job.cache.glob("tokens-*"))) == 1


def test_another_nodes_work_is_left_alone_where_locks_hold_only_within_a_node(job, monkeypatch):
    path, original = job.write("a.txt", "abc"), build.build

    def meanwhile_on_another_node(*arguments):
        facts = original(*arguments)
        monkeypatch.setattr(build, "build", original)
        monkeypatch.setattr(socket, "gethostname", lambda: "another")
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
        assert job.train(path).texts() == ["abc"]
        assert list(job.cache.glob("scratch/*/tokens.ids"))
        return facts

    monkeypatch.setattr(build, "build", meanwhile_on_another_node)
    assert job.train(path).texts() == ["abc"]


def test_runs_at_once_share_one_whole_entry(job):
    path = job.write("a.txt", "abcdefgh" * 200_000)
    outputs = [process.communicate()[0] for process in [job.start(path) for _ in range(4)]]
    plans = [json.loads(output.splitlines()[-1])["plan"] for output in outputs]
    assert plans == plans[:1] * 4
    assert len(job.read(plans[0]["train"]).stored) == 1_600_000
    assert not list(job.cache.glob("scratch/*"))


def test_the_model_is_reported_before_the_data_is_read(job):
    status, reports, errors = job.run(job.write("a.jsonl", "broken"))
    kinds = [kind for report in reports for kind in report if kind != "progress"]
    assert (status, kinds, errors) == (2, ["model", "invalid"], "")


def test_a_cache_that_cannot_be_written_is_one_line_and_status_one(job):
    job.cache = job.write("file", "") / "cache"
    status, reports, errors = job.run(job.write("a.txt", "abc"))
    assert (status, reports) == (1, [])
    [line] = errors.splitlines()
    assert str(job.cache) in line


def test_transformers_is_imported_only_to_tokenize_and_torch_never(job, gpt_like):
    def imports(path, **options):
        status, _, errors = job.run(path, env={"PYTHONPROFILEIMPORTTIME": "1"}, **options)
        assert status == 0
        return {line.split("|")[-1].strip() for line in errors.splitlines()}

    text, ids = job.write("a.txt", "abc"), job.write("a.jsonl", [{"input_ids": [1, 2]}])
    tokenizer = Path(gpt_like.name_or_path)
    assert "transformers" not in imports(text) | imports(ids, tokenizer=tokenizer)
    miss, hit = imports(text, tokenizer=tokenizer), imports(text, tokenizer=tokenizer)
    assert "transformers" in miss
    assert "torch._C" not in miss
    assert not hit & {"transformers", "numpy"}

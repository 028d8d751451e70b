"""Models, adapters and tokenizers by folder or hub name, against a hub served by the test."""

import hashlib
import json
import os
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
INDEX = json.dumps({"weight_map": {"x": "model-1.safetensors", "y": "model-2.safetensors"}})
REPOSITORIES = {
    "sharded": [
        "config.json",
        "tokenizer.json",
        "model.safetensors.index.json",
        "model-1.safetensors",
        "model-2.safetensors",
        "consolidated.safetensors",
        "pytorch_model.bin",
        "modeling.py",
        "original/model.safetensors",
    ],
    "pickled": ["config.json", "pytorch_model.bin"],
    "adapter": ["adapter_config.json", "adapter_model.safetensors", "optimizer.pt"],
}


def content(name):
    return (INDEX if name.endswith("index.json") else json.dumps({"name": name})).encode()


def etag(name):
    return hashlib.sha1(content(name)).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, owner, name, action, revision, *file = path.split("/", 5)
        commit = COMMITS.get(revision, revision)
        if self.server.down:
            self.reply(503)
        elif self.server.limits:
            self.server.asked.append(time.monotonic())
            self.reply(429, **self.server.limits.pop())
        elif name == "forbidden":
            self.reply(403)
        elif name not in REPOSITORIES:
            self.reply(404, X_Error_Code="GatedRepo" if name == "gated" else "RepoNotFound")
        elif commit not in COMMITS.values():
            self.reply(404, X_Error_Code="RevisionNotFound")
        elif action == "revision":
            self.reply(200, json.dumps({"id": f"{owner}/{name}", "sha": commit}).encode())
        elif action == "tree":
            files = [
                {"type": "file", "path": file, "size": len(content(file)), "oid": etag(file)}
                for file in REPOSITORIES[name]
            ]
            self.reply(200, json.dumps(files).encode())
        else:
            self.reply(200, content(file[0]), ETag=etag(file[0]), X_Repo_Commit=commit)

    do_HEAD = do_GET

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(job):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(job.folder / "hf"),
            "HF_HUB_CACHE": str(job.folder / "hf/hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }
        text = job.write("a.txt", "abc")

        def run(model, status=0, **request):
            """Returns the ModelSource, the refusal or standard error, by status."""
            actual, reports, errors = job.run(text, model=model, request=request, env=env)
            assert actual == status, (reports, errors)
            if status == 0:
                assert {"model": reports[-1]["plan"]["model"]} in reports
                return reports[-1]["plan"]["model"]
            return reports[-1]["invalid"] if status == 2 else errors

        server.down, server.run, server.limits, server.asked = False, run, [], []
        yield server
        server.shutdown()


def names(folder):
    return {path.name for path in Path(folder).iterdir()}


def test_only_the_weights_in_use_are_fetched_and_the_commit_is_recorded(hub):
    source = hub.run({"path": "org/sharded", "revision": "v1"})
    assert (source["revision"], source["weights_absent"]) == (COMMITS["v1"], False)
    assert names(source["folder"]) == set(REPOSITORIES["sharded"][:5])


def test_check_and_random_init_leave_the_weights_on_the_hub_but_fetch_an_adapter(hub):
    checked = hub.run({"path": "org/sharded", "adapter": "org/adapter"}, check_only=True)
    random = hub.run({"path": "org/pickled", "init": "random"}, check_only=True)
    assert (checked["weights_absent"], random["weights_absent"]) == (True, False)
    assert names(checked["folder"]) == {"config.json", "tokenizer.json"}
    assert names(checked["adapter_folder"]) == set(REPOSITORIES["adapter"][:2])
    assert names(random["folder"]) == {"config.json"}


def test_with_the_hub_down_a_cached_model_works_and_another_may_be_retried(hub):
    source = hub.run({"path": "org/sharded"})
    hub.down = True
    assert hub.run({"path": "org/sharded"}) == source
    [line] = hub.run({"path": "org/pickled"}, status=1).splitlines()
    assert "could not be reached" in line


def test_a_killed_download_leaves_nothing_behind_the_next(hub):
    folder = Path(hub.run({"path": "org/sharded"}, check_only=True)["folder"])
    leftover = folder.parents[1] / f"blobs/{etag('model-1.safetensors')}.12345678.incomplete"
    leftover.write_text("half")
    os.utime(leftover, (0, 0))
    # Another node may be writing this one, with a lock that holds only there.
    live = shutil.copy(leftover, leftover.with_name("other.12345678.incomplete"))
    hub.run({"path": "org/sharded"})
    assert (leftover.exists(), live.exists()) == (False, True)


def test_with_the_hub_down_a_model_that_from_pretrained_cached_works(hub, job):
    source = hub.run({"path": "org/sharded"})
    # It fetches single files, and keeps no list of them.
    shutil.rmtree(job.folder / "hf/hub/models--org--sharded/trees")
    hub.down = True
    assert hub.run({"path": "org/sharded"}) == source
    Path(source["folder"], "model-2.safetensors").unlink()
    assert "its cache has no model-2.safetensors" in hub.run({"path": "org/sharded"}, status=1)


def test_the_wait_that_a_429_names_is_kept(hub):
    hub.limits = [{"RateLimit": '"api";r=0;t=0'}, {"Retry_After": 1}]
    hub.run({"path": "org/sharded"})
    assert hub.asked[1] - hub.asked[0] >= 1


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"path": "org/typo"}, "org/typo is not a local folder, and the hub has no such model"),
        ({"path": "my/own/folder"}, "is not a local folder, and is not a hub name"),
        ({"path": "org/gated"}, "org/gated is gated"),
        ({"path": "org/forbidden"}, "if it is gated, and check that the scope of the token"),
        ({"path": "org/pickled"}, "org/pickled has only pickled weights (pytorch_model.bin)"),
        ({"path": "org/sharded", "revision": "v9"}, "model.revision: org/sharded has no branch"),
    ],
)
def test_a_name_that_gives_no_usable_model_is_refused(hub, model, words):
    assert words in hub.run(model, status=2)


def test_a_local_folder_that_is_missing_or_only_pickled_is_refused(job):
    text = job.write("a.txt", "abc")
    assert "neither" in job.refusal(text, model={"path": job.folder / "gone"})
    job.write("model/pytorch_model.bin", "")
    assert "only pickled weights" in job.refusal(text)
    assert job.plan(text, model={"init": "random"})["model"]["folder"] == str(job.model)


def test_a_tokenizers_own_code_is_never_run(job, gpt_like):
    shutil.copy(Path(gpt_like.name_or_path) / "tokenizer.json", job.model)
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    job.write("model/tokenizer_config.json", json.dumps(config))
    job.write("model/own.py", f"open({str(job.folder / 'ran')!r}, 'w')")
    assert "own code" in job.refusal(job.write("a.txt", "abc"), tokenizer=None)
    assert not (job.folder / "ran").exists()

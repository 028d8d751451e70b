"""Submitting from a laptop whose files no node sees, and taking the results back."""

import contextlib
import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench._machines import CREDENTIALS, HUB, HUB_ADDRESS, plain_environment
from tests.e2e import reference
from tests.e2e.apart import assert_same_run
from tests.e2e.exports import Exports, assert_same_folders
from tests.e2e.service import ROOT, Job, merged, until

SUBMIT = "import ballast, sys; print(ballast.Client().submit(sys.argv[1]).id)"
LOOKS_AROUND = """
import os
for path in sorted(os.path.join(d, n)[2:] for d, _, names in os.walk(".") for n in names):
    print(path)
os.listdir("empty")
print(open("outside").read(), flush=True)
os.system("./alias.sh")
"""


def submit_in_python(laptop, spec):
    command = [*laptop.prefix, sys.executable, "-c", SUBMIT, laptop.write(spec)]
    result = subprocess.run(command, env=laptop.env, capture_output=True, text=True)
    return Job(laptop, result.stdout.strip()) if result.returncode == 0 else result.stderr


def command(folder, code):
    return {
        "command": [sys.executable, "-S", "-c", code],
        "workdir": folder,
        "resources": {"device": "cpu"},
    }


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def trees_of(job):
    return job.ballast.site.stored(f"references/{job.id}")


@pytest.mark.parametrize("in_bucket", [False, True], ids=["server", "bucket"])
def test_a_lora_job_goes_from_the_laptop_and_back_as_it_would_on_one_machine(
    apart, in_bucket, ballast, llama
):
    laptop = apart(in_bucket=in_bucket).join("a", "b")
    model = laptop.site.bring(llama)
    write_files(model, {"pytorch_model.bin": "not needed", "checkpoint-5/optimizer.pt": "nor this"})
    (data := laptop.folder / "runs [old]" / "deep").mkdir(parents=True)
    for number in range(3):
        reference.write_rows(data / f"rows{number}.jsonl", reference.random_rows([9 + number] * 4))
    write_files(data, {"private.txt": "not matched", ".hidden.jsonl": "nor this"})
    spec = {
        "resources": {"ranks": 2, "device": "cpu"},
        "model": {"path": model, "lora": {"rank": 2}},
        "data": {"train": data.parent / "**/*.jsonl"},
        "training": {"steps": 3, "batch_size": 4, "micro_batch_size": 2, "precision": "fp32"},
    }
    first = laptop("submit", laptop.write(spec))
    assert f"Uploading {model}" in first.stderr
    job, calm = laptop.job_in(first.stdout).wait(), ballast.train(spec)
    assert_same_run(job, calm)
    assert not {"pytorch_model.bin", "optimizer.pt", "private.txt", ".hidden.jsonl"} & {
        path.name for path in laptop.site.disk("a").rglob("*")
    }
    assert_same_folders(job.export(), calm.export())
    expected = calm.export("--merge")
    shutil.move(model, laptop.folder / "moved")
    assert_same_folders(job.export("--merge"), expected)
    assert not list(laptop.folder.glob("*.download-*"))
    exports = Exports(job)
    assert_same_folders(exports.unpack(exports.wait(exports.create(merge=True))), expected)

    # From the storage, and from a copy on the laptop. Neither uploads the model again.
    longer = merged(spec, {"model": {"path": laptop.folder / "moved"}, "training": {"steps": 5}})
    whole = ballast.train(longer)
    for source in (
        job.checkpoints()[-1]["path"],
        laptop.site.bring(Path(calm.checkpoints()[-1]["path"])),
    ):
        again = laptop(
            "submit", laptop.write(merged(longer, {"checkpoint": {"resume_from": source}}))
        )
        assert "moved" not in again.stderr
        resumed = laptop.job_in(again.stdout).wait()
        assert resumed.checkpoints()[-1]["files"] == whole.checkpoints()[-1]["files"]
    assert_same_folders(resumed.export("--merge", "--step=3"), expected)

    from_python = submit_in_python(laptop, merged(longer, {"training": {"steps": 1}})).wait()
    assert len(set(trees_of(from_python)) & set(trees_of(job))) >= 2, "the same model and data"
    validation = reference.write_rows(laptop.folder / "new.jsonl", reference.random_rows([7] * 2))
    job.resume(f"data.validation={validation}", "training.steps=4")
    assert job.wait().steps()[-1]["validation_loss"] > 0


def test_a_template_travels_and_a_wrong_row_is_named_as_the_user_knows_it(apart, text_spec):
    laptop = apart().join("a", "b")
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    files = {
        "chat.jsonl": json.dumps({"messages": turns}) + "\n{broken\n",
        "mine.jinja": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}",
    }
    write_files(laptop.folder, files)
    data = {"train": laptop.folder / "chat.jsonl", "template": laptop.folder / "mine.jinja"}
    job = laptop.submit(laptop.own(text_spec(), {"data": data}))
    assert job.failure().startswith(f"{laptop.folder}/chat.jsonl:2: ")
    assert len(trees_of(job)) == 3


def test_both_clients_upload_the_same_code_and_honour_what_it_ignores(apart):
    laptop = apart().join("a", flags=["--allow-commands"])
    repository = write_files(
        laptop.folder / "repository", {".git/config": "", ".gitignore": ".env\n*.log\n"}
    )
    files = {
        ".gitignore": b"\xef\xbb\xbf/build/\r\n*.pt\r\n!keep.pt\r\n",
        ".ballastignore": b"\xef\xbb\xbfnotebooks/\r\n*.csv\r\n!small.csv\r\n",
        "lib/.gitignore": "generated.py\n",
        "run.sh": "#!/bin/sh\necho ran",
    }
    kept = ["lib/build/a.py", "lib/données 1.py", "generated.py", "keep.pt", "small.csv"]
    ignored = [
        ".env",
        "lib/run.log",
        "build/a.o",
        "lib/model.pt",
        "lib/generated.py",
        "notebooks/a",
        "big.csv",
    ]
    code = write_files(repository / "project", files | dict.fromkeys(kept + ignored, ""))
    (code / "run.sh").chmod(0o755)
    (code / "empty").mkdir()
    (code / "alias.sh").symlink_to("run.sh")
    (code / "outside").symlink_to("../.gitignore")
    spec = command(code, LOOKS_AROUND)
    jobs = [laptop.train(spec), submit_in_python(laptop, spec).wait()]
    listed = sorted([*files, *kept, "alias.sh", "outside"])
    for job in jobs:
        assert laptop("logs", job.id, "--attempt=1", "--rank=0").stdout.splitlines() == [
            *listed,
            ".env",
            "*.log",
            "",
            "ran",
        ]
    assert trees_of(jobs[0]) == trees_of(jobs[1])

    with (code / "weights").open("wb") as file:
        file.truncate(2 << 30)
    for refusal in (
        laptop("submit", laptop.write(spec), status=2).stderr,
        submit_in_python(laptop, spec),
    ):
        assert "past the limit of 1" in refusal
        assert ".ballastignore" in refusal


WRITES = """
import os, sys, time
lasting = os.environ["BALLAST_LASTING_FOLDER"]
print("first version", open("count").read(), sorted(os.listdir(lasting)))
if os.environ["BALLAST_ATTEMPT"] != "1":
    sys.exit("a bug")
for name in ("old", "new"):
    open(os.path.join(lasting, name), "w").write(name)
open("count", "w").write("1")
while not os.path.exists("go"):
    time.sleep(0.01)
os.remove(os.path.join(lasting, "old"))
time.sleep(1000)
"""


def test_code_is_fixed_and_what_it_writes_follows_it_to_another_node(apart):
    laptop = apart(in_bucket=True).join("a", flags=["--allow-commands"])
    code = write_files(laptop.folder / "code", {"main.py": WRITES, "count": "0"})
    spec = command(code, "exec(open('main.py').read())") | {"recovery": {"max_restarts": 1}}
    job = laptop.submit(spec)
    until(
        lambda: {"old", "new", "workdir/count"} <= set(laptop.site.stored(f"{job.id}/lasting")),
        "its files",
        0.1,
    )
    next(laptop.site.disk("a").rglob("workdir")).joinpath("go").touch()
    until(lambda: "old" not in laptop.site.stored(f"{job.id}/lasting"), "its deletion", 0.1)
    (code / "main.py").write_text("open('result', 'w').write('mended')")
    laptop.site.destroy("a")
    laptop.join("a", flags=["--allow-commands"])
    assert "a bug" in job.failure()
    log = laptop("logs", job.id, "--attempt=2", "--rank=0").stdout
    assert log.startswith("first version 1 ['.workdir', 'new', 'workdir']")
    job.resume()
    assert (job.wait().export() / "lasting/workdir/result").read_text() == "mended"


def test_an_upload_resumes_is_limited_and_expires_unless_a_job_needs_it(apart):
    laptop = apart("--max-upload-size=100MiB", "--upload-expiry=1h")
    files = {f"part{n}": random.Random(n).randbytes(1 << 20) for n in range(16)}
    spec = laptop.write(command(write_files(laptop.folder / "code", files), "pass"))
    laptop.site.machines.limit("laptop", "24mbit")
    with subprocess.Popen(
        [*laptop.prefix, "ballast", "submit", spec],
        env=laptop.env,
        stderr=subprocess.PIPE,
        text=True,
    ) as cut:
        assert cut.stderr.readline().endswith("(16.0 MiB).\n")
        assert cut.stderr.readline().endswith(" of 16.0 MiB\n"), "progress"
        until(lambda: len(laptop.site.stored("chunks")) > 2, "some chunks")
        cut.kill()
    until(lambda: not laptop.site.stored("drafts"), "the drafts to go")
    laptop.site.machines.limit("laptop", None)
    second = laptop("submit", spec)
    assert " of 16.0 MiB)." in second.stderr
    needed = laptop.site.stored("chunks")
    assert len(needed) == 17

    other = laptop.submit(command(write_files(laptop.folder / "other", {"file": "other"}), "pass"))
    laptop("cancel", other.id)
    laptop("delete", other.id, "--yes")
    write_files(Path(laptop.site.storage), {"drafts/left-by-a-crash": "x"})
    laptop.site.server.kill()
    laptop.site.server.wait()
    laptop.site.serve("--upload-expiry=1s")
    until(
        lambda: laptop.site.stored("chunks") == needed and not laptop.site.stored("drafts"),
        "the sweep",
    )
    laptop.join("a", flags=["--allow-commands"]).job_in(second.stdout).wait()

    os.truncate(laptop.folder / "code/part0", 200 << 20)
    assert (
        "past the server's --max-upload-size of 100.0 MiB"
        in laptop("submit", spec, status=2).stderr
    )


def test_data_and_models_may_lie_in_a_bucket(apart, ballast, llama, tmp_path):
    laptop = apart().join("a", "b")
    laptop.site.machines.start_bucket()
    for number in range(2):
        reference.write_rows(
            tmp_path / f"rows{number}.jsonl", reference.random_rows([8 + number] * 4)
        )
    laptop.site.machines.rclone("copy", llama, "s3:bucket/inputs/model")
    laptop.site.machines.rclone("copy", tmp_path, "s3:bucket/inputs/data")
    local = {
        "resources": {"ranks": 2, "device": "cpu"},
        "model": {"path": llama},
        "data": {"train": tmp_path / "rows*.jsonl"},
        "training": {"steps": 3, "batch_size": 4, "micro_batch_size": 2, "precision": "fp32"},
    }
    spec = merged(
        local,
        {
            "model": {"path": "s3://bucket/inputs/model/"},
            "data": {"train": "s3://bucket/inputs/data/rows*.jsonl"},
        },
    )
    assert_same_run(laptop.train(spec), ballast.train(local))
    missing = laptop.submit(merged(spec, {"data": {"train": "s3://bucket/inputs/none.jsonl"}}))
    assert missing.failure() == "data.train: no object matches s3://bucket/inputs/none.jsonl."
    checked = json.loads(laptop("check", laptop.write(spec), "--json", env=CREDENTIALS).stdout)
    assert (checked["spec"]["model"]["path"], checked["train"]["rows"]) == (
        "s3://bucket/inputs/model",
        "8",
    )


def test_the_recipe_for_three_bare_machines(machines, tmp_path):
    page = (ROOT / "docs/operations.md").read_text().partition("## Three bare machines")[2]
    blocks = re.findall(r"```sh\n(.*?)```", page.replace("10.0.0.1", HUB_ADDRESS), re.DOTALL)
    on_server, on_node, on_laptop = blocks[:3]
    homes = {name: machines.folder / tmp_path.name / name for name in (HUB, "a", "b", "laptop")}
    machines.mend()
    with contextlib.ExitStack() as stack:

        def run(name, script, *copied):
            prefix = machines.prefix(name, homes[name])
            for file in copied:
                shutil.copy(homes[HUB] / file, homes[name])
            # A checkout of its own.
            for folder in ("deploy", "docs", "examples"):
                shutil.copytree(ROOT / folder, homes[name] / folder)
            shutil.copy(ROOT / "README.md", homes[name])
            environment = plain_environment() | {"HOME": str(homes[name]), "XDG_CACHE_HOME": ""}
            script = f"trap 'kill $(jobs -p)' TERM; {script}\necho done; wait"
            shell = subprocess.Popen(
                [*prefix, "bash", "-ec", script], env=environment, stdout=subprocess.PIPE, text=True
            )
            stack.enter_context(shell)
            stack.callback(shell.terminate)
            return "".join(itertools.takewhile("done\n".__ne__, shell.stdout))

        run(HUB, on_server)
        for name in "ab":
            # These machines have one host name.
            run(
                name,
                on_node.replace(" &", f" --name={name} --gpus=none &"),
                "tls/ca.pem",
                "agent.token",
            )
        output = run(
            "laptop",
            on_laptop.replace(".yaml", ".yaml --set training.steps=5"),
            "tls/ca.pem",
            "ada.token",
        )
    assert "SUCCEEDED. Trained 5 steps" in output

"""Makes release-1.tar.xz. Run it with the programs and the Python package of 1a6d452.

The archive holds a database and a storage folder with three jobs at step 4, and what that release
went on to make of each.
"""

import json
import re
import shutil
import tarfile
from pathlib import Path

from tests.e2e import reference
from tests.e2e.service import merged
from tests.e2e.team import Team

SCRIPT = """
import torch
from ballast.train import Run
run = Run(steps=4, batch_size=3, seed=0)
model = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(2, 1))
run.restore(model, torch.optim.AdamW(model.parameters()))
for batch in run.batches(torch.arange(14.0).view(7, 2)):
    run.step(batch, lambda rows: model(rows).square().mean())
"""


def processor():
    """What decides which kernels round the results."""
    text = Path("/proc/cpuinfo").read_text()
    return sorted({*re.findall(r"AuthenticAMD|GenuineIntel|\b(?:avx|amx|fma)\w*", text)})


def specs(storage):
    base = {
        "resources": {"ranks": 2, "device": "cpu"},
        "model": {"path": storage / "model"},
        "data": {"train": storage / "train.jsonl", "sequence_length": 32},
        "training": {"steps": 4, "batch_size": 3},
        "optimizer": {"learning_rate": 1e-2},
        "checkpoint": {"keep": 1},
    }
    full = {
        "data": {"validation": storage / "validation.jsonl"},
        "training": {"precision": "fp16"},
        "optimizer": {"type": "adamw_8bit"},
        "loss_scale": {"initial": 2**20, "growth_interval": 2},
    }
    return {
        "full": merged(base, full),
        "lora": merged(base, {"model": {"lora": {"rank": 2, "dropout": 0.1}}}),
        "script": {
            "command": ["python", "-c", SCRIPT],
            "workdir": "/",
            "resources": {"device": "cpu"},
        },
    }


def history(job):
    return {name: job.ballast.records(name, job.id) for name in ("steps", "events", "checkpoints")}


def outcome(job):
    files = job.checkpoints()[-1]["files"]
    shards = [file["checksum"] for file in files if file["path"].endswith(".safetensors")]
    return {"rows": job.rows(), "shards": shards}


def main():
    folder = Path("/tmp/release-1")
    (folder / "storage").mkdir(parents=True)
    team = Team(folder)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    reference.save_model(
        team.storage / "model", tie_word_embeddings=True, attention_dropout=0.1, **small
    )
    for seed, name in enumerate(["train", "validation"]):
        reference.write_rows(team.storage / f"{name}.jsonl", reference.random_rows([20] * 7, seed))
    try:
        team.serve().join("node", 2, flags=["--allow-commands"])
        jobs = {name: team.train(spec) for name, spec in specs(team.storage).items()}
        facts = {name: {"id": job.id, "history": history(job)} for name, job in jobs.items()}
        team.stop_server()
        shutil.copytree(team.storage, folder / "kept/storage")
        shutil.copytree(team.home, folder / "kept/home", ignore=shutil.ignore_patterns("token"))
        team.serve()
        for name, job in jobs.items():
            job.resume("training.steps=8")
            facts[name]["outcome"] = outcome(job.wait())
    finally:
        team.close()
    (folder / "kept/facts.json").write_text(json.dumps({"processor": processor(), "jobs": facts}))
    with tarfile.open(Path(__file__).with_name("release-1.tar.xz"), "w:xz") as archive:
        archive.add(folder / "kept", ".")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()

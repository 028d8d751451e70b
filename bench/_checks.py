"""The checks of `bench gpu`. Each returns what it saw, or raises what is wrong."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bench import _reference
from bench._reference import History
from bench._rows import write_rows
from bench._service import Record, Service, until
from bench._sides import Job
from bench._workloads import Workload, repeat_text, workload_named
from bench.models import try_model

# The `gpu` workload in miniature, with heads as wide, so that attention takes the same kernels.
_SHAPE = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
_LENGTHS = [11, 101, 64, 2, 37, 128, 5, 90] * 3
_BATCH = 4
_STEPS = len(_LENGTHS) // _BATCH
# Relative, as in the tests on CPUs.
_TOLERANCE = {"fp32": 1e-4, "fp16": 3e-3, "bf16": 3e-2}


class CheckError(Exception):
    pass


def _demand(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckError(otherwise)


def _follows(steps: list[Record], history: History, tolerance: float) -> str:
    _demand(len(steps) == len(history), f"{len(steps)} steps in place of {len(history)}")
    worst = 0.0
    for step, expected in zip(steps, history, strict=True):
        for field, theirs in zip(("loss", "grad_norm"), expected, strict=True):
            error = abs(float(step[field]) / theirs - 1)
            _demand(error <= tolerance, f"step {step['step']}: {field} {step[field]}, not {theirs}")
            worst = max(worst, error)
    return f"losses and gradient norms within {worst:.1e} (limit {tolerance:.0e})"


def save_miniature(folder: Path, **settings: Any) -> Path:
    return _reference.save_model(folder, "qwen2", **_SHAPE | settings)


def kernel_tests(device: str) -> str:
    trainer = os.environ.get("BALLAST_TRAINER") or shutil.which("ballast-trainer")
    command = [str(Path(trainer or "").with_name("ballast-kernel-tests")), device]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    lines = result.stdout.splitlines()
    passed = sum(line.startswith("ok ") for line in lines)
    rest = "\n".join(line for line in lines if not line.startswith("ok "))
    _demand(passed and result.returncode == 0, f"status {result.returncode}, {passed} ok: {rest}")
    return f"{passed} checks"


@dataclass
class Checks:
    """Those that run jobs."""

    service: Service
    device: str
    ranks: int
    # Of a GPU; or the limit that stands for it on a CPU.
    memory_bytes: int
    text: Path

    def parity(self, kernels: str, precision: str) -> str:
        # Between them, the two precisions take both ways of sharding.
        sharding = "full" if precision == "fp32" else "optimizer"
        changes = {"training.steps": _STEPS, "training.sharding": sharding}
        with self._job(self._model, kernels, precision, changes) as job:
            job.finish()
            return _follows(job.rows(), self._history, _TOLERANCE[precision])

    def model(self, model_type: str) -> str:
        outcome, details = try_model(self.service, model_type, self.device, self.ranks)
        _demand(outcome == "passes", f"{outcome}: {details}")
        return f"{details} of transformers; bit-identical after a kill"

    def nccl(self) -> str:
        folder = self.service.folder / "nccl"
        # NCCL then names each collective, in a file for each process.
        logging = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "COLL"}
        with Service(folder, **logging, NCCL_DEBUG_FILE=f"{folder}/%p.nccl") as service:
            logged = replace(self, service=service)
            with logged._job(self._model, "auto", "bf16", {"training.steps": 1}) as job:
                job.finish()
        log = "".join(path.read_text() for path in folder.glob("*.nccl"))
        calls = Counter(re.findall(r"(\w+): opCount", log))
        seen = ", ".join(f"{count} {name}" for name, count in calls.items()) or "no call"
        # On one rank PyTorch copies in place of a reduce-scatter.
        reduced = calls["ReduceScatter"] or self.ranks == 1
        _demand(calls["AllGather"] and reduced, f"NCCL's log shows {seen}")
        return f"NCCL's log shows {seen}"

    def overflow(self, kernels: str) -> str:
        changes = {"training.steps": _STEPS, "loss_scale.initial": 2**40}
        with self._job(self._model, kernels, "fp16", changes) as job:
            job.finish()
            record, steps = self.service.show(job.id), job.rows()
        _demand(record["overflows"] > 15, f"only {record['overflows']} overflows from 2^40")
        close = _follows(steps, self._history, _TOLERANCE["fp16"])
        return f"{record['overflows']} overflows from a scale of 2^40, no batch lost; {close}"

    def widening(self, kernels: str) -> str:
        model = _reference.load_model(self._model)
        model.model.embed_tokens.weight.data[self._rows[0]["input_ids"][0]] *= 1e7
        model.save_pretrained(folder := self.service.folder / "huge")
        with self._job(folder, kernels, "fp16", {"training.steps": 2}) as job:
            job.finish()
            widened, steps = self.service.show(job.id)["widened_steps"], job.rows()
        _demand(widened, "no step was widened, although a weight is beyond fp16's range")
        close = _follows(steps, _reference.train(model, self._rows, _BATCH, 2), _TOLERANCE["bf16"])
        return f"{widened} of 2 steps redone in a wider type; {close}"

    def kill(self, kernels: str) -> str:
        model = save_miniature(self.service.folder / "dropout", attention_dropout=0.1)
        changes: Record = {
            "loss_scale.initial": 2**20,
            "loss_scale.growth_interval": 3,
            "recovery.max_restarts": 1,
        }
        # It has no end, so the kill cannot come too late. The other job then goes as far.
        with self._job(model, kernels, "fp16", changes) as job:
            job.wait_for_steps(_STEPS)
            os.kill(job.pids()[-1], signal.SIGKILL)
            until(lambda: sum(s.attempt > 1 for s in job.steps()) > _STEPS, "the restart", 0.2)
            self.service.call("pause", job.id)
            attempts, outcome = job.attempts(), self.service.outcome(job.id)
        causes, second = [attempt["cause"] for attempt in attempts], attempts[1]
        _demand(causes == ["CRASH", "PAUSED"], f"its attempts ended as {causes}")
        _demand(second["restored_from"] == "SNAPSHOT", f"restored from {second['restored_from']}")
        changes["training.steps"] = second["end_step"]
        with self._job(model, kernels, "fp16", changes) as job:
            job.finish()
            expected = self.service.outcome(job.id)
        differing = [name for name in expected if outcome[name] != expected[name]]
        _demand(not differing, f"these differ from an undisturbed run's: {', '.join(differing)}")
        return f"resumed after step {second['start_step']}; bit-identical at {second['end_step']}"

    def lora(self, kernels: str) -> str:
        return self._as_on_cpus(kernels, {"model.lora.rank": 4})

    def eight_bit(self, kernels: str) -> str:
        return self._as_on_cpus(kernels, {"optimizer.type": "adamw_8bit"})

    def recomputation(self, kernels: str) -> str:
        model = save_miniature(self.service.folder / "dropout", attention_dropout=0.1)
        outcomes = []
        for recompute in False, True:
            changes = {"training.steps": 3, "training.recompute_activations": recompute}
            with self._job(model, kernels, "fp16", changes) as job:
                job.finish()
                outcomes.append(self.service.outcome(job.id))
        _demand(outcomes[0] == outcomes[1], "recomputed activations changed the result")
        return "bit-identical to the run that keeps them, with dropout"

    def evaluation(self, kernels: str) -> str:
        rows = _reference.random_rows([12, 60, 7, 33, 21], seed=1, masked=True)
        validation = write_rows(self.service.folder / "validation.jsonl", rows)
        changes = {"training.steps": 2, "data.validation": validation}
        with self._job(self._model, kernels, "fp32", changes) as job:
            job.finish()
            found = float(job.rows()[-1]["validation_loss"])
        model = _reference.load_model(self._model)
        _reference.train(model, self._rows, _BATCH, 2)
        expected = _reference.batch_loss(model, rows).item()
        error = abs(found / expected - 1)
        _demand(error <= _TOLERANCE["fp32"], f"a validation loss of {found}, not {expected}")
        return f"the validation loss is within {error:.1e} of transformers'"

    def out_of_memory(self, kernels: str) -> str:
        whole = self._too_large()
        changes: Record = {"training.steps": 2, "training.kernels": kernels}
        mebibytes = self.memory_bytes >> 20
        limit = {} if self.device == "cuda" else {"resources.memory_per_rank": f"{mebibytes}MiB"}
        with Job(self.service, whole, changes | limit) as job:
            job.finish()
            attempts, steps = job.attempts(), job.rows()
        *refused, last = attempts
        causes = [attempt["cause"] for attempt in refused]
        _demand(set(causes) == {"OUT_OF_MEMORY"}, f"attempts before the last: {causes}")
        roomy = replace(whole, micro_batch_size=max(1, last["micro_batch_size"] // 2))
        with Job(self.service, roomy, changes) as job:
            job.finish()
            history = [(row["loss"], row["grad_norm"]) for row in job.rows()]
        return (
            f"micro-batch {whole.batch_size} did not fit in {mebibytes:,} MiB and "
            f"{last['micro_batch_size']} did; {_follows(steps, history, 1e-3)}"
        )

    def _as_on_cpus(self, kernels: str, changes: Record) -> str:
        """There, the tests hold it to libraries that a GPU host may lack."""
        other = "fused" if kernels == "libtorch" else "libtorch"
        runs = []
        for device, chosen in ("cpu", other), (self.device, kernels):
            more = {"training.steps": _STEPS, "resources.device": device}
            with self._job(self._model, chosen, "fp32", changes | more) as job:
                job.finish()
                runs.append(job.rows())
        history = [(row["loss"], row["grad_norm"]) for row in runs[0]]
        return f"beside CPU ranks with {other} kernels, {_follows(runs[1], history, 1e-3)}"

    def _too_large(self) -> Workload:
        """Few weights, and a micro-batch whose activations alone overfill the device."""
        layers, length = (32, 2048) if self.device == "cuda" else (2, 128)
        small = workload_named("small", self.text)
        config = json.loads((small.model / "config.json").read_text())
        folder = self.service.folder / "deep"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
        # The least that a backward pass needs to be kept, in fp32.
        token_bytes = layers * 4 * (2 * config["intermediate_size"] + 4 * config["hidden_size"])
        rows = math.ceil(1.25 * self.memory_bytes / token_bytes / length)
        data = repeat_text(self.text, folder / "train.txt", 2 * rows * length)
        return Workload(folder, data, rows, rows, length, ranks=1, device=self.device)

    def _job(self, model: Path, kernels: str, precision: str, changes: Record) -> Job:
        data = write_rows(self.service.folder / "rows.jsonl", self._rows)
        workload = Workload(
            model, data, _BATCH, 2, max(_LENGTHS), self.ranks, self.device, precision
        )
        usual = {
            "model.init": "pretrained",
            "data.shuffle": False,
            "training.kernels": kernels,
            "training.sharding": "full",
            "optimizer.learning_rate": 1e-3,
            "recovery.max_restarts": 0,  # A restart would hide a crash.
        }
        return Job(self.service, workload, usual | changes)

    @cached_property
    def _model(self) -> Path:
        return save_miniature(self.service.folder / "model")

    @cached_property
    def _rows(self) -> list[Record]:
        return _reference.random_rows(_LENGTHS, masked=True)

    @cached_property
    def _history(self) -> History:
        return _reference.train(_reference.load_model(self._model), self._rows, _BATCH, _STEPS)

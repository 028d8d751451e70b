"""TensorBoard, MLflow and W&B, each read back with its own library."""

import contextlib
import os
import signal
import socket
import sqlite3
import subprocess

import numpy as np
import pytest

from tests.e2e import extras
from tests.e2e.service import merged, until

pytestmark = extras.needed

READ_TENSORBOARD = """
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    run = EventAccumulator(sys.argv[1], {"scalars": 0, "tensors": 0}).Reload()
    result = {tag: [[e.step, e.value] for e in run.Scalars(tag)] for tag in run.Tags()["scalars"]}
    result["samples"] = [e.step for e in run.Tensors("samples/1")]
"""
READ_MLFLOW = """
    from mlflow import MlflowClient
    client = MlflowClient(sys.argv[1])
    [run] = client.search_runs([client.get_experiment_by_name("ballast").experiment_id])
    metrics = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    result = {name: sorted([m.step, m.value] for m in each) for name, each in metrics.items()}
    result |= {"status": run.info.status, "params": run.data.params}
"""
READ_WANDB = """
    import pathlib
    from wandb.proto.wandb_internal_pb2 import Record
    result = {}
    for file in sorted(pathlib.Path(sys.argv[1]).glob("offline-run-*/*.wandb")):
        # Its records are framed as in LevelDB's log: blocks of 32 KiB, after a header of 7 bytes.
        data, at, whole = file.read_bytes(), 7, b""
        while (at := at + (-at % 32768 if -at % 32768 < 7 else 0)) + 7 <= len(data):
            size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                record, whole = Record.FromString(whole), b""
                if record.HasField("run"):
                    result["ids"] = sorted({*result.get("ids", []), record.run.run_id})
                for item in record.history.item:
                    point = [record.history.step.num, json.loads(item.value_json)]
                    result.setdefault(item.key or ".".join(item.nested_key), []).append(point)
"""


class MLflowServer:
    """Its port is bound from the start, and refuses calls until `start`."""

    def __init__(self, folder):
        self.folder, self.process = folder, None
        self.socket = socket.socket()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(("127.0.0.1", 0))
        self.port = self.socket.getsockname()[1]
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        command = [
            extras.PYTHON,
            "-m",
            "mlflow",
            "server",
            "--host=127.0.0.1",
            f"--port={self.port}",
            "--workers=1",
            f"--backend-store-uri=sqlite:///{self.folder}/mlflow.db",
        ]
        env = os.environ | {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        log = self.folder / "mlflow.log"
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=env, stdout=file, stderr=file, start_new_session=True
            )
        until(
            lambda: self.process.poll() is not None or "startup complete" in log.read_text(),
            "MLflow",
            0.2,
        )
        assert self.process.poll() is None, log.read_text()

    def close(self):
        self.socket.close()
        if self.process:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    server = MLflowServer(tmp_path)
    yield server
    server.close()


def trackers_due(service):
    with contextlib.closing(sqlite3.connect(service.home / "ballast.db")) as database:
        return database.execute("SELECT count(*) FROM trackers WHERE due").fetchone()[0]


def test_each_has_one_run_with_exactly_the_jobs_steps(team, mlflow, moving_spec, tmp_path):
    """Across two kills, a dead server, a resume, and an MLflow that is down at first."""
    team.env |= {
        "MLFLOW_TRACKING_URI": mlflow.uri,
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
    }
    team.env |= {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    changes = {
        "report_to": ["tensorboard", "mlflow", "wandb"],
        "data": {"validation_fraction": 0.05},
        "training": {"steps": 10**6, "evaluate_every": 25, "samples": ["The"], "sample_tokens": 2},
        "optimizer": {"schedule": "constant"},
        # So that a kill loses steps that the trackers have.
        "checkpoint": {"every_steps": 40, "snapshots": False},
    }
    job = team.serve().join("a", slots=2).submit(merged(moving_spec, changes))
    job.attempt(1, step=30).kill(0)
    until(lambda: job.show()["tracker_runs"].keys() == {"tensorboard", "wandb"}, "two runs", 0.2)
    job.attempt(2, step=job.show()["step"] + 10).kill(1)
    job.attempt(3, step=job.show()["step"] + 10)
    team("pause", job.id)
    assert until(lambda: job.events("WARNING"), "a warning", 0.2)[0].startswith("report_to: mlflow")
    mlflow.start()
    until(lambda: not trackers_due(team), "all steps", 0.2)
    team.process.kill()
    team.process.wait()
    team.serve()
    job.resume(f"training.steps={job.show()['step'] + 30}", "optimizer.learning_rate=1e-3")
    job.wait()
    until(lambda: not trackers_due(team), "the last steps", 0.2)
    assert job.causes() == ["CRASH", "CRASH", "PAUSED", "COMPLETED"]
    assert sum(job.attempts("lost_steps")) > 0

    losses = [[row["step"], row["loss"]] for row in job.steps()]
    evaluations = [[each["step"], each["loss"]] for each in job.evaluations()]
    board = extras.evaluate(READ_TENSORBOARD, job.show()["tracker_runs"]["tensorboard"])
    for name, points in {"train/loss": losses, "eval/loss": evaluations}.items():
        assert board[name] == [[step, float(np.float32(value))] for step, value in points]
    assert board["samples"] == [step for step, _ in evaluations]
    flow, bias = (
        extras.evaluate(READ_MLFLOW, mlflow.uri),
        extras.evaluate(READ_WANDB, tmp_path / "wandb"),
    )
    for run in (flow, bias):
        assert (run["train/loss"], run["eval/loss"]) == (losses, evaluations)
    assert (flow["status"], flow["params"]["optimizer.learning_rate"]) == ("FINISHED", "0.003")
    assert bias["ids"] == [job.id]


def test_a_tracker_that_is_not_set_up_costs_a_warning(ballast, text_spec):
    assert "MLFLOW_TRACKING_URI" not in ballast.env
    job = ballast.train(text_spec(report_to="mlflow", training={"steps": 2}))
    assert (
        "MLFLOW_TRACKING_URI is not set"
        in until(lambda: job.events("WARNING"), "a warning", 0.2)[0]
    )
    assert (
        "tensorboard"
        in ballast("submit", ballast.write(text_spec(report_to="tensorbord")), status=2).stderr
    )

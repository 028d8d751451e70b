"""One run for each job, in TensorBoard, MLflow or W&B.

The server remembers how far a tracker has got, but may die before it hears that. So each kind also
makes a step that comes again harmless.
"""

import html
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Protocol

from .errors import RefusalError, require
from .news import Json, Point, points_in


class Tracker(Protocol):
    # Where people find the run.
    address: str

    def log(self, points: list[Point]) -> None:
        """Returns once they are the tracker's."""

    def describe(self, settings: dict[str, str]) -> None: ...

    def finish(self, state: str) -> None:
        """The job has stopped. A resume opens the run again."""


class TensorBoard:
    def __init__(self, delivery: Json) -> None:
        require("tensorboard")
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        job = delivery["job"]
        # A resume may rename the job.
        name = re.sub(r"[^\w.-]+", "_", job["name"])[:50].lstrip(".")
        earlier = Path(delivery["folder"]).glob(f"*{job['id']}")
        self.address = str(next(earlier, Path(delivery["folder"], f"{name}-{job['id']}")))
        self._event, self._writer = event_pb2.Event, EventFileWriter(self.address)
        # Readers drop what earlier files have from this step on.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.add_event(self._event(step=delivery["after_step"] + 1, session_log=start))
        self._next_step = delivery["after_step"] + 1

    def log(self, points: list[Point]) -> None:
        for point in points:
            event = self._event(step=point.step, wall_time=point.time)
            for name, value in point.values.items():
                event.summary.value.add(tag=name, simple_value=value)
            for number, sample in enumerate(point.samples, start=1):
                event.summary.MergeFrom(_text(f"samples/{number}", "\n\n".join(sample)))
            self._writer.add_event(event)
            self._next_step = point.step + 1
        self._writer.flush()

    def describe(self, settings: dict[str, str]) -> None:
        text = "\n".join(f"{name}: {value}" for name, value in sorted(settings.items()))
        self._writer.add_event(self._event(step=self._next_step, summary=_text("settings", text)))

    def finish(self, state: str) -> None:
        self._writer.close()


def _text(tag: str, text: str) -> Any:
    from tensorboard.plugins.text.summary_v2 import text_pb

    return text_pb(tag, f"<pre>{html.escape(text)}</pre>")


class MLflow:
    _STATES: ClassVar = {
        "SUCCEEDED": "FINISHED",
        "FAILED": "FAILED",
        "CANCELLED": "KILLED",
        "PAUSED": "SCHEDULED",
    }
    _METRICS_AT_ONCE = 1000

    def __init__(self, delivery: Json) -> None:
        require("mlflow")
        if not (uri := os.environ.get("MLFLOW_TRACKING_URI")):
            raise RefusalError("MLFLOW_TRACKING_URI is not set.")
        # The server tries again, so the library need not.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        from mlflow import MlflowClient

        job, client = delivery["job"], MlflowClient(uri)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "ballast")
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        runs = client.search_runs([experiment], f"tags.`ballast.job_id` = '{job['id']}'")
        run = (
            runs[0]
            if runs
            else client.create_run(
                experiment, run_name=job["name"], tags={"ballast.job_id": job["id"]}
            )
        )
        self._client, self._id = client, run.info.run_id
        self._params = run.data.params
        client.update_run(self._id, "RUNNING")
        # The address may hold a password.
        site = re.sub(r"//[^/]*@", "//", uri).rstrip("/")
        self.address = f"{site}/#/experiments/{experiment}/runs/{self._id}"

    def log(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        # MLflow keeps one of those that agree in name, value, time and step.
        metrics = [
            Metric(name, value, round(1000 * point.time), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        for first in range(0, len(metrics), self._METRICS_AT_ONCE):
            self._client.log_batch(
                self._id, metrics[first : first + self._METRICS_AT_ONCE], synchronous=True
            )

    def describe(self, settings: dict[str, str]) -> None:
        from mlflow.entities import Param, RunTag

        settings = {
            re.sub(r"[^\w. -]|\.(?=\.)", "_", name)[:200]: value[:500]
            for name, value in settings.items()
        }
        # A parameter cannot change, so what a resume or a new label changes is a tag.
        tags = {
            name.removeprefix("labels."): value
            for name, value in settings.items()
            if name.startswith("labels.") or self._params.get(name, value) != value
        }
        params = {
            name: value
            for name, value in settings.items()
            if name not in self._params and not name.startswith("labels.")
        }
        self._client.log_batch(
            self._id,
            params=[Param(*each) for each in params.items()],
            tags=[RunTag(*each) for each in tags.items()],
            synchronous=True,
        )
        self._params |= params

    def finish(self, state: str) -> None:
        self._client.set_terminated(self._id, self._STATES[state])


class WeightsAndBiases:
    def __init__(self, delivery: Json) -> None:
        require("wandb")
        import wandb

        job = delivery["job"]
        folder = Path(os.environ.get("WANDB_DIR") or Path(delivery["folder"]).parent)
        folder.mkdir(parents=True, exist_ok=True)
        # This machine and this program are not those that train.
        quiet = wandb.Settings(
            silent=True,
            console="off",
            x_disable_stats=True,
            x_disable_meta=True,
            disable_git=True,
            disable_code=True,
            x_save_requirements=False,
        )
        self._table = wandb.Table
        # W&B passes over steps that a resumed run has.
        self._run = wandb.init(
            id=job["id"],
            name=job["name"],
            group=job["sweep"] or None,
            project=os.environ.get("WANDB_PROJECT", "ballast"),
            dir=folder,
            resume="allow",
            settings=quiet,
        )
        self.address = str(Path(self._run.dir).parent if self._run.offline else self._run.url)

    def log(self, points: list[Point]) -> None:
        for point in points:
            samples = (
                {"samples": self._table(["prompt", "completion"], point.samples)}
                if point.samples
                else {}
            )
            self._run.log(point.values | samples, step=point.step, commit=True)

    def describe(self, settings: dict[str, str]) -> None:
        self._run.config.update(settings, allow_val_change=True)

    def finish(self, state: str) -> None:
        self._run.finish(exit_code=int(state in ("FAILED", "CANCELLED")))


KINDS: dict[str, Callable[[Json], Tracker]] = {
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
    "wandb": WeightsAndBiases,
}


class Run:
    """Opens its tracker at the first delivery."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._tracker: Tracker | None = None
        self._settings: Json = {}

    def deliver(self, delivery: Json) -> str:
        tracker = self._tracker = self._tracker or KINDS[self._kind](delivery)
        if self._settings != delivery["settings"]:
            tracker.describe(delivery["settings"])
            self._settings = delivery["settings"]
        tracker.log(points_in(delivery))
        if delivery["is_last"]:
            tracker.finish(delivery["job"]["state"])
        return tracker.address

from __future__ import annotations

import contextlib
import itertools
import json
import os
import tempfile
import time
import uuid
from collections.abc import Container, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ballast import _endpoint
from ballast._connection import STOPPED, Connection
from ballast._errors import (
    InvalidArgumentError,
    JobError,
    UnavailableError,
    WaitTimeoutError,
)
from ballast._messages import message_class, to_record
from ballast._program import run_program
from ballast._spec import ParsedJob, assignments
from ballast._uploads import check_inputs_are_here, upload_inputs
from ballast.records import Checkpoint, Comparison, Evaluation, Event, Job, Row, Step, Sweep

_PAGE_SIZE = 1000
_SWEEP_POLL_SECONDS = 0.25

# A job file's path, or a dict of the same shape.
Spec = Mapping[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True, slots=True)
class Update:
    """News of a job that is being watched."""

    job: Job
    last_step: Step | None
    """The newest step. `Client.steps` has them all."""
    events: list[Event]
    """Those since the update before."""


class Client:
    """Submits jobs to a Ballast server, and reads their history. Threads may share one.

    With no `server` and no BALLAST_SERVER it uses the local service, and starts that if need be.
    `token`, `ca_file` and `insecure` default to BALLAST_TOKEN, BALLAST_CA_FILE and
    BALLAST_INSECURE. A call is tried again until the server has been away for `patience` seconds:
    by default 30, or 3 if it is not local and has never answered.

    Where a call takes a `job_id`, that may also be a Job, a job's name or the start of its id.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        insecure: bool | None = None,
        patience: float | None = None,
    ) -> None:
        server = server or os.environ.get("BALLAST_SERVER")
        self._is_local = not server
        self._server = (
            _endpoint.remote(server, token, ca_file, insecure) if server else _endpoint.Home(token)
        )
        self._connection = Connection(self._server, patience)

    def close(self) -> None:
        """Frees the connection. Jobs go on."""
        self._connection.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(
        self,
        spec: Spec,
        *,
        overrides: Mapping[str, Any] | None = None,
        request_id: str | None = None,
    ) -> Job:
        """Queues a job, from a job file or a dict of the same shape.

        `overrides`, such as {"training.steps": 5}, are as `--set`. Relative paths start at the
        file's folder, or in a dict at the current one. Files that the nodes do not see are
        uploaded. Submitting the same spec again with the same `request_id` returns the first job.
        """
        request_id = request_id or uuid.uuid4().hex
        try:
            job = self._create(self._parse(spec, overrides or {}), request_id)
        except UnavailableError as error:
            advice = f"To try again with no risk of two jobs, pass request_id={request_id!r}."
            raise UnavailableError(f"{error}\n{advice}") from None
        return _job(job)

    def job(self, job_id: Job | str) -> Job:
        """The job as it is now."""
        return _job(self._connection.call("GetJob", id=_id(job_id)))

    def jobs(
        self,
        *,
        state: str | None = None,
        name: str | None = None,
        user: str | None = None,
        cause: str | None = None,
        since: datetime | None = None,
        labels: Mapping[str, object] | None = None,
        where: str | Iterable[str] = (),
        sweep: Sweep | str | None = None,
        sort: str | None = None,
        limit: int | None = None,
    ) -> list[Job]:
        """Newest first. `cause` is that of any attempt. A `since` with no zone is local time.

        A label of None may have any value. `where` and `sort` are as on the command line:
        "validation_loss<1.2", and "validation_loss" or "-token_accuracy".
        """
        if limit is not None and limit < 0:
            raise InvalidArgumentError(f"limit is {limit}; it must be at least 0.")
        start = None
        if since is not None:
            start = message_class("ListJobsRequest")().since
            start.FromDatetime(since.astimezone(timezone.utc))
        jobs = self._list(
            "Jobs",
            limit,
            state=_choice("state", state, message_class("Job").State),
            cause=_choice("cause", cause, message_class("Attempt").Cause),
            name=name,
            user=user,
            since=start,
            labels=[
                name if value is None else f"{name}={value}"
                for name, value in (labels or {}).items()
            ],
            where=[where] if isinstance(where, str) else where,
            sweep=sweep and _id(sweep),
            order_by=sort,
        )
        return list(itertools.islice(jobs, limit))

    def steps(self, job_id: Job | str) -> list[Step]:
        """All of them, oldest first."""
        return list(self._list("Steps", job_id=_id(job_id)))

    def events(self, job_id: Job | str) -> list[Event]:
        """All of them, oldest first."""
        return list(self._list("Events", job_id=_id(job_id)))

    def checkpoints(self, job_id: Job | str) -> list[Checkpoint]:
        """Those that are kept, oldest first."""
        return list(self._list("Checkpoints", job_id=_id(job_id)))

    def evaluations(self, job_id: Job | str) -> list[Evaluation]:
        """All of them, from the baseline on, with what the model said to training.samples."""
        return list(self._list("Evaluations", job_id=_id(job_id)))

    def rows(self, job_id: Job | str, step: int) -> list[Row]:
        """What that step trained on."""
        return list(self._list("Rows", job_id=_id(job_id), step=step))

    def logs(self, job_id: Job | str, *, attempt: int | None = None, rank: int = 0) -> str:
        """What one rank wrote, by default in the last attempt. With none, the preparation."""
        job = self.job(job_id)
        attempt = len(job.attempts) if attempt is None else attempt
        which = (
            {"attempt": attempt, "rank": rank}
            if job.attempts or attempt
            else {"source": "PREPARATION"}
        )
        pieces, offset = [], 0
        while (
            piece := self._connection.call("ReadLog", job_id=job.id, offset=offset, **which)
        ).data:
            pieces.append(piece.data)
            offset = max(offset, piece.offset) + len(piece.data)
        return b"".join(pieces).decode(errors="replace")

    def compare(self, *jobs: Job | str) -> Comparison:
        """The settings that differ, and the step at which each pair parts."""
        comparison: Comparison = to_record(self._connection.call("CompareJobs", ids=map(_id, jobs)))
        return comparison

    def label(self, job_id: Job | str, labels: Mapping[str, object]) -> Job:
        """Sets those labels. None removes one."""
        given = {name: str(value) for name, value in labels.items() if value is not None}
        return _job(
            self._connection.call(
                "LabelJob", id=_id(job_id), set=given, remove=labels.keys() - given.keys()
            )
        )

    def fork(
        self,
        job_id: Job | str,
        *,
        step: int | None = None,
        overrides: Mapping[str, Any] | None = None,
        request_id: str | None = None,
    ) -> Job:
        """Queues a job that goes on from that step of another, by default its newest."""
        parent = self._connection.call("GetJob", id=_id(job_id))
        request: dict[str, Any] = {
            "id": parent.id,
            "step": step,
            "environment": self._environment(),
        }
        if overrides:
            spec = ParsedJob(self._connection, overrides, base=parent.spec).spec
            request |= {"spec": spec, "uploads": self._upload(job_id=parent.id, spec=spec)}
        return _job(
            self._connection.call("ForkJob", request_id=request_id or uuid.uuid4().hex, **request)
        )

    def submit_sweep(
        self,
        spec: Spec,
        *,
        overrides: Mapping[str, Any] | None = None,
        request_id: str | None = None,
    ) -> Sweep:
        """As `submit`, for a spec with a `sweep` section."""
        parsed = self._parse(spec, overrides or {})
        if not parsed.trials:
            raise InvalidArgumentError("The spec has no `sweep` section.")
        uploads: list[dict[str, str]] = []
        try:
            for trial in parsed.trials:
                uploads += self._upload([each["path"] for each in uploads], spec=trial["spec"])
            return _sweep(
                self._connection.call(
                    "CreateSweep",
                    spec=parsed.spec,
                    trials=parsed.trials,
                    uploads=uploads,
                    request_id=request_id or uuid.uuid4().hex,
                    environment=self._environment(),
                )
            )
        except InvalidArgumentError as refusal:
            raise parsed.locate(refusal) from None

    def sweep(self, sweep_id: Sweep | str) -> Sweep:
        """The sweep as it is now, with its best trial first."""
        return _sweep(self._connection.call("GetSweep", id=_id(sweep_id)))

    def sweeps(self) -> list[Sweep]:
        """Newest first."""
        return list(self._list("Sweeps"))

    def wait_for_sweep(self, sweep_id: Sweep | str, *, timeout: float | None = None) -> Sweep:
        """Returns the sweep once it has ended."""
        began = time.monotonic()
        while (sweep := self.sweep(sweep_id)).end_time is None:
            if timeout is not None and time.monotonic() - began >= timeout:
                raise WaitTimeoutError(f"{sweep.id} has not ended after {timeout} s.")
            time.sleep(_SWEEP_POLL_SECONDS)
        return sweep

    def cancel_sweep(self, sweep_id: Sweep | str) -> Sweep:
        """Ends the sweep, and asks for its trials to be cancelled. Those that lost stay paused."""
        return _sweep(self._connection.call("CancelSweep", id=_id(sweep_id)))

    def delete(self, job_id: Job | str, *, files_only: bool = False) -> None:
        """Deletes a stopped job's folder and, unless `files_only`, its history."""
        self._connection.call("DeleteJob", id=_id(job_id), files_only=files_only)

    def check(
        self,
        spec: Spec,
        *,
        overrides: Mapping[str, Any] | None = None,
        card: str | None = None,
        host_memory: str | None = None,
    ) -> dict[str, Any]:
        """What `ballast check --json` prints. It runs that program here."""
        layers = [spec, overrides or {}] if isinstance(spec, Mapping) else [overrides or {}]
        words = [f"--set={os.fsdecode(each)}" for layer in layers for each in assignments(layer)]
        words += _flags(card=card, host_memory=host_memory)
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "job.json") if isinstance(spec, Mapping) else Path(spec)
            if isinstance(spec, Mapping):
                file.write_text(
                    json.dumps({"workdir": str(Path.cwd())} if "command" in spec else {})
                )
            result: dict[str, Any] = json.loads(
                run_program(self._server, "check", "--json", *words, "--", str(file))
            )
        return result

    def export(
        self,
        job_id: Job | str,
        path: str | os.PathLike[str],
        *,
        step: int | None = None,
        best: bool = False,
        merge: bool = False,
        merge_base: str | None = None,
        format: str | None = None,
        dtype: str | None = None,
        trust_remote_code: bool = False,
    ) -> Path:
        """As `ballast export`, which it runs here. Returns `path`."""
        flags = _flags(
            step=step,
            best=best,
            merge=merge,
            merge_base=merge_base,
            format=format,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
        )
        run_program(self._server, "export", *flags, "--", self.job(job_id).id, os.fspath(path))
        return Path(path)

    def watch(
        self, job_id: Job | str, *, timeout: float | None = None
    ) -> Generator[Update, None, None]:
        """Yields the job now and as it changes, until it ends or pauses.

        Each of its events comes once and in order, from the first, even if the server restarts.
        """
        before = None
        with contextlib.closing(self._connection.watch(_id(job_id), timeout)) as responses:
            try:
                for response in responses:
                    # A new stream begins with the job, changed or not.
                    if response.events or response.job != before:
                        has_step = response.HasField("last_step")
                        yield Update(
                            job=to_record(response.job),
                            last_step=to_record(response.last_step) if has_step else None,
                            events=[to_record(event) for event in response.events],
                        )
                    before = response.job
            except TimeoutError:
                raise WaitTimeoutError(
                    f"{_id(job_id)} has not stopped after {timeout} s."
                ) from None

    def wait(self, job_id: Job | str, *, timeout: float | None = None, check: bool = True) -> Job:
        """Returns the job once it ends or pauses. With `check`, all but success raises JobError."""
        for update in self.watch(job_id, timeout=timeout):
            job = update.job
        if check and job.state != "SUCCEEDED":
            raise JobError(job)
        return job

    def pause(self, job_id: Job | str, *, timeout: float | None = None) -> Job:
        """Saves the job and frees its slots. Returns it once it is paused, or has ended first."""
        self._connection.call("PauseJob", id=_id(job_id))
        return self.wait(job_id, timeout=timeout, check=False)

    def cancel(self, job_id: Job | str, *, timeout: float | None = None) -> Job:
        """Ends the job, and returns it once that is done. Its checkpoints stay."""
        self._connection.call("CancelJob", id=_id(job_id))
        return self.wait(job_id, timeout=timeout, check=False)

    def resume(self, job_id: Job | str, *, overrides: Mapping[str, Any] | None = None) -> Job:
        """Queues a stopped job again, to go on from its newest checkpoint."""
        before = self._connection.call("GetJob", id=_id(job_id))
        request: dict[str, Any] = {"id": before.id, "environment": self._environment()}
        if overrides:
            spec = ParsedJob(self._connection, overrides, base=before.spec).spec
            request |= {"spec": spec, "set_fields": list(_fields(overrides))}
        request["uploads"] = self._upload(job_id=before.id, spec=request.get("spec"))
        tries = itertools.count()

        # ResumeJob has no request id. After a lost answer, the job shows whether it took effect.
        def attempt() -> Any:
            if next(tries) > 0 and _job(before).state in STOPPED:
                now = self._connection.call_once("GetJob", id=_id(job_id))
                if _progress(now) != _progress(before):
                    return now
            return self._connection.call_once("ResumeJob", **request)

        return _job(self._connection.retry(attempt))

    def _parse(self, spec: Spec, overrides: Mapping[str, Any]) -> ParsedJob:
        if not isinstance(spec, Mapping):
            return ParsedJob(self._connection, overrides, file=Path(spec))
        # In an override, None removes a variable. Here it is more likely one that was not set.
        for name, value in env.items() if isinstance(env := spec.get("env"), Mapping) else ():
            if value is None:
                raise InvalidArgumentError(f"env.{name} must be a single value.")
        return ParsedJob(self._connection, spec, overrides)

    def _create(self, parsed: ParsedJob, request_id: str) -> Any:
        request = {"request_id": request_id, "environment": self._environment()}
        try:
            uploads = self._upload(spec=parsed.spec)
            return self._connection.call("CreateJob", spec=parsed.spec, uploads=uploads, **request)
        except InvalidArgumentError as refusal:
            raise parsed.locate(refusal) from None

    def _upload(self, done: Container[str] = (), **request: Any) -> list[dict[str, str]]:
        if not self._is_local:
            return upload_inputs(self._connection, done, **request)
        check_inputs_are_here(self._connection, **request)
        return []

    def _environment(self) -> dict[str, list[bytes]] | None:
        """Only on this machine is it one that a job could run in."""
        variables = [b"=".join(pair) for pair in os.environb.items()]
        return {"variables": variables} if self._is_local else None

    def _list(self, kind: str, limit: int | None = None, **fields: Any) -> Iterator[Any]:
        page_size = min(limit or _PAGE_SIZE, _PAGE_SIZE)
        token = ""
        while True:
            page = self._connection.call(
                f"List{kind}", page_size=page_size, page_token=token, **fields
            )
            yield from map(to_record, getattr(page, kind.lower()))
            if not (token := page.next_page_token):
                return


def _id(which: Job | Sweep | str) -> str:
    if not isinstance(which, Job | Sweep | str):
        raise InvalidArgumentError(f"Give a job or its id, and not a {type(which).__name__}.")
    return which if isinstance(which, str) else which.id


def _flags(**options: object) -> list[str]:
    """As the command line takes them. None and False are left out."""
    given = {
        f"--{name.replace('_', '-')}": value
        for name, value in options.items()
        if value is not None and value is not False
    }
    return [flag if value is True else f"{flag}={value}" for flag, value in given.items()]


def _sweep(message: Any) -> Sweep:
    sweep: Sweep = to_record(message)
    return sweep


def _job(message: Any) -> Job:
    job: Job = to_record(message)
    return job


def _progress(job: Any) -> object:
    return job.state, job.end_time, len(job.attempts)


def _fields(overrides: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in overrides.items():
        if isinstance(value, Mapping):
            yield from _fields(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def _choice(what: str, name: str | None, enum: Any) -> str | None:
    # The first means unspecified.
    choices = enum.keys()[1:]
    if name is not None and name.upper() not in choices:
        raise InvalidArgumentError(f'{what} cannot be "{name}". Choose from {", ".join(choices)}.')
    return name and name.upper()

from __future__ import annotations

import contextlib
import itertools
import os
import uuid
from collections.abc import Generator, Iterator, Mapping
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
from ballast._spec import ParsedJob
from ballast._uploads import upload_inputs
from ballast.records import Checkpoint, Event, Job, Step

_PAGE_SIZE = 1000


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
        self._connection = Connection(
            _endpoint.remote(server, token, ca_file, insecure) if server else _endpoint.Home(token),
            patience,
        )

    def close(self) -> None:
        """Frees the connection. Jobs go on."""
        self._connection.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(
        self,
        spec: Mapping[str, Any] | str | os.PathLike[str],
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

    def job(self, job_id: str) -> Job:
        """The job as it is now."""
        return _job(self._connection.call("GetJob", id=job_id))

    def jobs(
        self,
        *,
        state: str | None = None,
        name: str | None = None,
        user: str | None = None,
        cause: str | None = None,
        since: datetime | None = None,
        limit: int | None = None,
    ) -> list[Job]:
        """Newest first. `cause` is that of any attempt. A `since` with no zone is local time."""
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
        )
        return list(itertools.islice(jobs, limit))

    def steps(self, job_id: str) -> list[Step]:
        """All of them, oldest first."""
        return list(self._list("Steps", job_id=job_id))

    def events(self, job_id: str) -> list[Event]:
        """All of them, oldest first."""
        return list(self._list("Events", job_id=job_id))

    def checkpoints(self, job_id: str) -> list[Checkpoint]:
        """Those that are kept, oldest first."""
        return list(self._list("Checkpoints", job_id=job_id))

    def watch(self, job_id: str, *, timeout: float | None = None) -> Generator[Update, None, None]:
        """Yields the job now and as it changes, until it ends or pauses.

        Each of its events comes once and in order, from the first, even if the server restarts.
        """
        before = None
        with contextlib.closing(self._connection.watch(job_id, timeout)) as responses:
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
                raise WaitTimeoutError(f"{job_id} has not stopped after {timeout} s.") from None

    def wait(self, job_id: str, *, timeout: float | None = None, check: bool = True) -> Job:
        """Returns the job once it ends or pauses. With `check`, all but success raises JobError."""
        for update in self.watch(job_id, timeout=timeout):
            job = update.job
        if check and job.state != "SUCCEEDED":
            raise JobError(job)
        return job

    def pause(self, job_id: str, *, timeout: float | None = None) -> Job:
        """Saves the job and frees its slots. Returns it once it is paused, or has ended first."""
        self._connection.call("PauseJob", id=job_id)
        return self.wait(job_id, timeout=timeout, check=False)

    def cancel(self, job_id: str, *, timeout: float | None = None) -> Job:
        """Ends the job, and returns it once that is done. Its checkpoints stay."""
        self._connection.call("CancelJob", id=job_id)
        return self.wait(job_id, timeout=timeout, check=False)

    def resume(self, job_id: str, *, overrides: Mapping[str, Any] | None = None) -> Job:
        """Queues a stopped job again, to go on from its newest checkpoint."""
        before = self._connection.call("GetJob", id=job_id)
        request: dict[str, Any] = {"id": job_id, "environment": self._environment()}
        if overrides:
            spec = ParsedJob(self._connection, overrides, base=before.spec).spec
            request |= {"spec": spec, "set_fields": list(_fields(overrides))}
        request["uploads"] = self._upload(job_id=job_id, spec=request.get("spec"))
        tries = itertools.count()

        # ResumeJob has no request id. After a lost answer, the job shows whether it took effect.
        def attempt() -> Any:
            if next(tries) > 0 and _job(before).state in STOPPED:
                now = self._connection.call_once("GetJob", id=job_id)
                if _progress(now) != _progress(before):
                    return now
            return self._connection.call_once("ResumeJob", **request)

        return _job(self._connection.retry(attempt))

    def _parse(
        self, spec: Mapping[str, Any] | str | os.PathLike[str], overrides: Mapping[str, Any]
    ) -> ParsedJob:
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

    def _upload(self, **request: Any) -> list[dict[str, str]]:
        return [] if self._is_local else upload_inputs(self._connection, **request)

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

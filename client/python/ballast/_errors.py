from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ballast.records import Job


class BallastError(Exception):
    """The base of all that the client raises."""


class InvalidArgumentError(BallastError, ValueError):
    """A wrong spec, job file or setting. The message names it."""


class NotFoundError(BallastError):
    """There is no such job."""


class AlreadyExistsError(BallastError):
    """The request id was used before, with another spec or by another user."""


class FailedPreconditionError(BallastError):
    """The job's state does not allow the call."""


class UnauthenticatedError(BallastError):
    """The token is missing, unknown or revoked."""


class PermissionDeniedError(BallastError):
    """The token's role or limits forbid the call."""


class ResourceExhaustedError(BallastError):
    """The queue is full, or another of the server's limits was reached."""


class UnavailableError(BallastError, ConnectionError):
    """The server did not answer, although it was tried again."""


class WaitTimeoutError(BallastError, TimeoutError):
    """The job had not stopped when the timeout passed. It goes on."""


class JobError(BallastError):
    """The job stopped without succeeding. `job` is its record."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        return f"{self.job.id} {self.job.state}. {self.job.state_reason}"

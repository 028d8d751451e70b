"""Ballast from Python: `Client` submits and follows jobs, and `ballast.train` serves scripts.

Importing this needs nothing but the standard library.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ballast._errors import (
    AlreadyExistsError,
    BallastError,
    FailedPreconditionError,
    InvalidArgumentError,
    JobError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
    WaitTimeoutError,
)
from ballast._version import __version__

__all__ = [
    "AlreadyExistsError",
    "BallastError",
    "Client",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "JobError",
    "NotFoundError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "UnauthenticatedError",
    "UnavailableError",
    "Update",
    "WaitTimeoutError",
    "__version__",
    "records",
]

if TYPE_CHECKING:
    from ballast import records
    from ballast._client import Client, Update
else:
    # A training script's environment may have no grpcio or protobuf.
    def __getattr__(name):
        if name == "records":
            return import_module("ballast.records")
        if name in ("Client", "Update"):
            return getattr(import_module("ballast._client"), name)
        raise AttributeError(f"module 'ballast' has no attribute {name!r}")

"""Calls to the server, tried again while it is away."""

import math
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

import grpc
from google.protobuf import message_factory

from ballast import _errors
from ballast._endpoint import Endpoint, Home
from ballast._messages import METHODS

T = TypeVar("T")

STOPPED = ("PAUSED", "SUCCEEDED", "FAILED", "CANCELLED")

# In seconds.
_CALL_TIMEOUT = 60.0
_LEAST_TIMEOUT = 1.0
# gRPC takes a deadline that overflows for one that has passed.
_MOST_TIMEOUT = 1e9
_RETRY_INTERVAL = 0.1
# For a server that has never answered, and for one that has and may be restarting.
_FIRST_PATIENCE = 3.0
_PATIENCE = 30.0

_Code = grpc.StatusCode
# A server that shuts down, or drops a slow watcher, cancels the stream.
_PASSING = {_Code.UNAVAILABLE, _Code.CANCELLED, _Code.DEADLINE_EXCEEDED}
_ERRORS = {
    _Code.ALREADY_EXISTS: _errors.AlreadyExistsError,
    _Code.FAILED_PRECONDITION: _errors.FailedPreconditionError,
    _Code.INVALID_ARGUMENT: _errors.InvalidArgumentError,
    _Code.NOT_FOUND: _errors.NotFoundError,
    _Code.PERMISSION_DENIED: _errors.PermissionDeniedError,
    _Code.RESOURCE_EXHAUSTED: _errors.ResourceExhaustedError,
    _Code.UNAUTHENTICATED: _errors.UnauthenticatedError,
}


class Connection:
    """Any number of threads may use one."""

    def __init__(self, server: Endpoint | Home, patience: float | None) -> None:
        self._server = server
        self._patience = patience
        self._has_answered = False
        self._lock = threading.Lock()
        self._current: tuple[Endpoint, grpc.Channel] | None = None

    def close(self) -> None:
        with self._lock:
            if self._current is not None:
                self._current[1].close()
            self._current = None

    def call(self, method: str, **fields: Any) -> Any:
        """For calls that are safe to repeat."""
        return self.retry(lambda: self.call_once(method, **fields))

    def call_once(self, method: str, **fields: Any) -> Any:
        """For use within `retry`."""
        response = self._send(method, fields, _CALL_TIMEOUT)
        self._has_answered = True
        return response

    def stream_once(self, method: str, requests: Iterable[Any]) -> Any:
        """Likewise, for a call that takes a stream."""
        return self._start(method, "stream_unary", iter(requests), None)

    def retry(self, attempt: Callable[[], T], progress: Callable[[], object] = lambda: None) -> T:
        """The patience begins anew whenever `progress` has changed."""
        self._wake()
        failing_since, reached = None, progress()
        while True:
            try:
                return attempt()
            except grpc.RpcError as error:
                if reached != progress():
                    failing_since, reached = None, progress()
                failing_since = failing_since or time.monotonic()
                self._bear(error, failing_since)

    def watch(self, job_id: str, timeout: float | None) -> Generator[Any, None, None]:
        """WatchJob's responses, across restarts. Raises TimeoutError once `timeout` has passed."""
        self._wake()
        # Even a timeout of 0 must hear of a job that has stopped already.
        deadline = math.inf if timeout is None else time.monotonic() + max(timeout, _LEAST_TIMEOUT)
        after_event = 0
        failing_since = None
        overtime = False
        while True:
            left = None if deadline == math.inf else min(deadline - time.monotonic(), _MOST_TIMEOUT)
            stream = self._send("WatchJob", {"id": job_id, "after_event": after_event}, left)
            try:
                for response in stream:
                    self._has_answered, failing_since = True, None
                    if response.events:
                        after_event = response.events[-1].number
                    yield response
                return
            except grpc.RpcError as error:
                if left is not None and error.code() == _Code.DEADLINE_EXCEEDED:
                    # The job may have stopped in time, while the caller was slow to read.
                    if overtime or not self._has_stopped(job_id):
                        raise TimeoutError from None
                    overtime, deadline = True, time.monotonic() + _CALL_TIMEOUT
                    continue
                failing_since = failing_since or time.monotonic()
                self._bear(error, failing_since)
            finally:
                # A watcher that was abandoned would count against the user's limit.
                stream.cancel()

    def _has_stopped(self, job_id: str) -> bool:
        try:
            job = self._send("GetJob", {"id": job_id}, _LEAST_TIMEOUT)
        except grpc.RpcError:
            return False
        return job.State.Name(job.state) in STOPPED

    def _wake(self) -> None:
        # Only as a call begins: a watcher that started it again would undo `ballast down`.
        if isinstance(self._server, Home) and self._server.endpoint() is None:
            self._server.start()

    def _connect(self) -> tuple[Endpoint, grpc.Channel]:
        # A local service may come back on another port.
        endpoint = self._server.endpoint() if isinstance(self._server, Home) else self._server
        with self._lock:
            if endpoint is not None and (self._current is None or self._current[0] != endpoint):
                self._current = (endpoint, endpoint.open())
            if self._current is None:
                raise _errors.UnavailableError("Ballast was stopped just after it started.")
            return self._current

    def _send(self, name: str, fields: dict[str, Any], timeout: float | None) -> Any:
        request = message_factory.GetMessageClass(METHODS[name].input_type)(**fields)
        return self._start(
            name, "unary_stream" if name == "WatchJob" else "unary_unary", request, timeout
        )

    def _start(self, name: str, kind: str, request: Any, timeout: float | None) -> Any:
        method = METHODS[name]
        endpoint, channel = self._connect()
        function = getattr(channel, kind)(
            f"/{method.containing_service.full_name}/{name}",
            request_serializer=lambda message: message.SerializeToString(),
            response_deserializer=message_factory.GetMessageClass(method.output_type).FromString,
        )
        return function(request, timeout, [("authorization", f"Bearer {endpoint.token}")])

    def _bear(self, error: Any, failing_since: float) -> None:
        """Returns when it is time for another try, or raises what the user should see."""
        if error.code() not in _PASSING:
            self._has_answered = True
            raise _ERRORS.get(error.code(), _errors.BallastError)(error.details()) from None
        server = self._server
        if isinstance(server, Home) and not server.is_up():
            message = "Ballast was stopped. Unfinished jobs go on when it next starts."
            raise _errors.UnavailableError(message) from None
        expected = isinstance(server, Home) or self._has_answered
        usual = _PATIENCE if expected else _FIRST_PATIENCE
        if time.monotonic() - failing_since >= (
            usual if self._patience is None else self._patience
        ):
            message = f"No answer from the server at {self._connect()[0].address}: "
            message += error.details()
            if not expected:
                message += "\nIf it is up, check that it and BALLAST_CA_FILE or BALLAST_INSECURE "
                message += "agree about TLS."
            raise _errors.UnavailableError(message) from None
        time.sleep(_RETRY_INTERVAL)

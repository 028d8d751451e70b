"""Finds the server, its token and how to trust it, by the command line's rules."""

import fcntl
import ipaddress
import json
import os
import re
import shutil
import struct
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from ballast._errors import InvalidArgumentError, UnavailableError

# Reconnects within a second of the server's return, notices a server that has vanished, and
# ignores proxy settings.
_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 3000),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
]


@dataclass(frozen=True)
class Endpoint:
    address: str
    token: str = field(repr=False)
    tls: bool = False
    # None for the usual authorities.
    authorities: bytes | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[ -~]*", self.token):
            raise InvalidArgumentError("The token must be one line of ASCII.")

    def open(self) -> grpc.Channel:
        if not self.tls:
            return grpc.insecure_channel(self.address, _OPTIONS)
        trust = grpc.ssl_channel_credentials(self.authorities)
        return grpc.secure_channel(self.address, trust, _OPTIONS)


def remote(
    address: str, token: str | None, ca_file: str | os.PathLike[str] | None, insecure: bool | None
) -> Endpoint:
    """What is None comes from the environment."""
    token = (os.environ.get("BALLAST_TOKEN", "") if token is None else token).strip()
    ca_file = os.environ.get("BALLAST_CA_FILE") if ca_file is None else ca_file
    if insecure is None:
        insecure = os.environ.get("BALLAST_INSECURE", "").lower() in ("1", "true", "yes", "on")
    if insecure or (not ca_file and _is_loopback(address)):
        return Endpoint(address, token)
    return Endpoint(address, token, True, _read_pem(Path(ca_file)) if ca_file else None)


def _is_loopback(address: str) -> bool:
    host = address.rsplit(":", 1)[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _read_pem(path: Path) -> bytes:
    try:
        pem = path.read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"{path}: {error.strerror}.") from error
    if b"-----BEGIN " not in pem:
        raise InvalidArgumentError(f"{path} is not a PEM file.")
    return pem


def find_program() -> str | None:
    """The command line, on PATH or beside the interpreter."""
    folders = [*os.get_exec_path(), str(Path(sys.executable).parent)]
    return shutil.which("ballast", path=os.pathsep.join(folders))


class Home:
    """This user's local service, in $BALLAST_HOME."""

    def __init__(self, token: str | None) -> None:
        chosen = os.environ.get("BALLAST_HOME")
        self.folder = Path(chosen or Path.home() / ".local/share/ballast").absolute()
        self._token = token

    def is_up(self) -> bool:
        """Asks about the lock, since taking it would turn away a service that is starting."""
        layout = struct.Struct("hhqqi4x")  # struct flock
        try:
            with (self.folder / "up.lock").open("rb") as lock:
                held = fcntl.fcntl(lock, fcntl.F_OFD_GETLK, layout.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        except OSError:
            return False
        return bool(layout.unpack(held)[0] != fcntl.F_UNLCK)

    def endpoint(self) -> Endpoint | None:
        """None while it is down, starting or leaving. One that was killed leaves its file."""
        if not self.is_up():
            return None
        try:
            address = json.loads((self.folder / "endpoint.json").read_text())["grpc"]
            token = (self.folder / "token").read_text() if self._token is None else self._token
        except (OSError, ValueError):
            return None
        return Endpoint(address, token.strip())

    def start(self) -> None:
        """Any command starts the service, and returns once it is ready."""
        program = find_program()
        if program is None:
            raise UnavailableError(
                f"No Ballast is up in {self.folder}, and the program `ballast` is not on PATH to "
                "start one. To reach another server, set BALLAST_SERVER and BALLAST_TOKEN."
            )
        variables = os.environ | {"BALLAST_HOME": str(self.folder), "BALLAST_SERVER": ""}
        result = subprocess.run([program, "nodes"], env=variables, capture_output=True, text=True)
        if result.returncode != 0:
            raise UnavailableError(result.stderr.strip())

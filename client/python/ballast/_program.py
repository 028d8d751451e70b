"""Runs the command line, for the work that is done on this machine and not by the server."""

import os
import subprocess
import tempfile

from ballast._endpoint import Endpoint, Home, find_program
from ballast._errors import BallastError, InvalidArgumentError, UnavailableError


def run_program(server: Endpoint | Home, *words: str) -> str:
    """Returns its output."""
    program = find_program()
    if program is None:
        raise UnavailableError(f"`{words[0]}` runs here, and needs the program `ballast` on PATH.")
    ours = ("BALLAST_SERVER", "BALLAST_TOKEN", "BALLAST_CA_FILE", "BALLAST_INSECURE")
    variables = {name: value for name, value in os.environ.items() if name not in ours}
    with tempfile.NamedTemporaryFile() as authorities:
        if isinstance(server, Home):
            variables["BALLAST_HOME"] = str(server.folder)
        else:
            variables |= {"BALLAST_SERVER": server.address, "BALLAST_TOKEN": server.token}
            if not server.tls:
                variables["BALLAST_INSECURE"] = "1"
            if server.authorities:
                authorities.write(server.authorities)
                authorities.flush()
                variables["BALLAST_CA_FILE"] = authorities.name
        result = subprocess.run(
            [program, *words],
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    if result.returncode == 0:
        return result.stdout
    kind = {2: InvalidArgumentError, 3: UnavailableError}.get(result.returncode, BallastError)
    raise kind(result.stderr.strip())

"""A server, nodes and a laptop that share no folder."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Self

from bench._machines import CREDENTIALS, HUB, HUB_ADDRESS, Machines, plain_environment
from bench._service import Record, Service, until

_FETCH = """import sys, urllib.request as r
print(r.urlopen(r.Request(sys.argv[1], headers={"Authorization": sys.argv[2]})).read().decode())"""


class Site(Service):
    """For the length of a `with`. `folder` is the laptop's disk, and commands run there."""

    def __init__(self, machines: Machines, name: str, *flags: str, in_bucket: bool = False) -> None:
        self.machines = machines
        self.root = machines.folder / name
        super().__init__(self.root / "laptop", *flags)
        self.prefix = machines.prefix("laptop", self.folder)
        self.in_bucket = in_bucket
        self.storage = f"s3://bucket/{name}" if in_bucket else str(self.disk("server") / "storage")
        self.agents: dict[str, subprocess.Popen[bytes]] = {}
        self.server_environment = CREDENTIALS
        self._env = plain_environment() | {
            "BALLAST_SERVER": f"{HUB_ADDRESS}:7470",
            "BALLAST_INSECURE": "1",
            "BALLAST_HOME": str(self.home),
        }

    @property
    def environment(self) -> dict[str, str]:
        return self._env

    @property
    def server(self) -> subprocess.Popen[bytes]:
        return self._process

    def __enter__(self) -> Self:
        self.machines.mend()
        if self.in_bucket:
            self.machines.start_bucket()
        self.serve()
        self._agent_token = self.call("token", "create", "--user=nodes", "--role=agent")
        return self

    def disk(self, name: str) -> Path:
        return self.root / name

    def log(self, name: str) -> Path:
        return self.root / f"{name}.log"

    def serve(self, *more: str) -> None:
        """`more` replaces flags of the same names."""
        flags = {flag.partition("=")[0]: flag for flag in (*self._flags, *more)}.values()
        command = [
            *(
                "ballast-server",
                f"--database={self.disk('server')}/ballast.db",
                f"--storage={self.storage}",
            ),
            *(f"--listen={HUB_ADDRESS}:7470", f"--http={HUB_ADDRESS}:7471", "--insecure", *flags),
        ]
        log = self.log("server")
        before = log.read_text().count("Serving") if log.exists() else 0
        self._process = self._start("server", HUB, command, self.server_environment)
        until(
            lambda: self._process.poll() is not None or log.read_text().count("Serving") > before,
            "the server",
            0.01,
        )
        if self._process.poll() is not None:
            raise RuntimeError(log.read_text())
        self._env["BALLAST_TOKEN"] = (self.disk("server") / "token").read_text().strip()

    def join(
        self,
        name: str,
        *flags: str,
        slots: int = 1,
        environment: dict[str, str] | None = None,
        machine: str = "",
    ) -> Self:
        """By default it has the bucket's credentials if the storage is there."""
        disk = self.disk(name)
        disk.mkdir(exist_ok=True)
        (disk / "token").write_text(self._agent_token)
        command = [
            *(
                "ballast-agent",
                f"--server={HUB_ADDRESS}:7470",
                f"--token-file={disk}/token",
                "--insecure",
            ),
            *(
                f"--name={name}",
                f"--cpu-slots={slots}",
                "--gpus=none",
                f"--ready-file={disk}/ready",
                *flags,
            ),
        ]
        if environment is None:
            environment = CREDENTIALS if self.in_bucket else {}
        (disk / "ready").unlink(missing_ok=True)
        own = {"XDG_CACHE_HOME": str(disk), "HF_HOME": str(disk / "huggingface")}
        agent = self.agents[name] = self._start(name, machine or name, command, own | environment)
        until(
            lambda: agent.poll() is not None or (disk / "ready").exists(), f"{name} to join", 0.01
        )
        if agent.poll() is not None:
            raise RuntimeError(self.log(name).read_text())
        return self

    def destroy(self, name: str) -> None:
        """Its processes die, and its disk is wiped."""
        agent = self.agents.pop(name)
        agent.kill()
        agent.wait()
        shutil.rmtree(self.disk(name), ignore_errors=True)

    def bring(self, path: Path) -> Path:
        """A copy on the laptop, which no node sees."""
        target = self.folder / path.name
        if not target.exists():
            (shutil.copytree if path.is_dir() else shutil.copy)(path, target)
        return target

    def stored(self, folder: str = "") -> list[str]:
        """The paths of the objects in that folder of the storage."""
        if self.in_bucket:
            listing = self.machines.rclone(
                "lsf", "-R", "--files-only", self._remote(f"{self.storage}/{folder}")
            )
            return sorted(listing.splitlines())
        top = Path(self.storage, folder)
        return sorted(
            str((Path(where) / name).relative_to(top))
            for where, _, names in os.walk(top)
            for name in names
        )

    def _remote(self, address: str) -> str:
        return address.replace("s3://", "s3:")

    def _shards(self, checkpoint: Record) -> list[object]:
        paths = [f"{checkpoint['path']}/{file['path']}" for file in checkpoint["files"]]
        if self.in_bucket:
            return [
                self.machines.rclone("hashsum", "sha256", "--download", self._remote(path))[:64]
                for path in paths
            ]
        return [hashlib.sha256(Path(path).read_bytes()).hexdigest() for path in paths]

    def _scrape(self) -> str:
        words = [f"http://{HUB_ADDRESS}:7471/metrics", f"Bearer {self._env['BALLAST_TOKEN']}"]
        return self.machines.run(
            HUB, sys.executable, "-S", "-c", _FETCH, *words, env=plain_environment()
        )

    def _start(
        self, name: str, machine: str, command: list[str], environment: dict[str, str]
    ) -> subprocess.Popen[bytes]:
        words = [*self.machines.prefix(machine, self.disk(name)), *command]
        with self.log(name).open("a") as log:
            return subprocess.Popen(
                words,
                env=plain_environment() | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _stop(self) -> None:
        for process in (*self.agents.values(), self._process):
            process.kill()
            process.wait()

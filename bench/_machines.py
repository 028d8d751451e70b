"""Machines that share no folder, as network and mount namespaces on one switch. It needs root."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

from bench._service import until

# The switch's own namespace, where the server and the bucket are.
HUB = "hub"
HUB_ADDRESS = "192.0.2.1"
SECRET_KEY = "a-secret-that-must-not-show"
# SeaweedFS is on the hub's loopback, and the others reach it through _faulty_proxy.py.
S3_ON_LOOPBACK = "http://127.0.0.1:8333"
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "AKIDBALLASTTEST",
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_ENDPOINT_URL": f"http://{HUB_ADDRESS}:9000",
}
# Covers the folder $0, but for the disk $1.
_HIDE = """cd "$1" && mount -t tmpfs tmpfs "$0" && mkdir -p "$1" &&
mount --no-canonicalize --bind . "$1" && cd "$1" && shift && exec "$@" """


def are_available() -> bool:
    return os.geteuid() == 0 and all(map(shutil.which, ("ip", "tc", "weed", "rclone")))


def plain_environment() -> dict[str, str]:
    """With no way to a real bucket, nor to a cloud's metadata address."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "BALLAST_SERVER"))}
    return {k: v for k, v in kept.items() if not k.lower().endswith("_proxy")} | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_CONFIG_FILE": os.devnull,
    }


class Machines:
    """For the length of a `with`. Each sees only its own disk of all that is in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._names: list[str] = []
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        if not are_available():
            raise SystemExit(
                "This needs root, iproute2, and the programs that `./dev test` installs."
            )
        self._add(HUB)
        for words in (
            # Left to itself, a bridge changes its address as machines join, and ARP lags behind.
            "link add switch address 02:00:00:00:00:01 type bridge",
            f"address add {HUB_ADDRESS}/24 dev switch",
            "link set switch up",
        ):
            self.run(HUB, "ip", *words.split())
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
        for name in self._names:
            subprocess.run(["ip", "netns", "delete", self._namespace(name)], check=True)
        shutil.rmtree(self.folder / "seaweed", ignore_errors=True)

    def prefix(self, name: str, disk: Path | None = None) -> list[str]:
        """Runs the command after it on that machine, which is made if it is new."""
        if name not in self._names:
            self._add(name)
            pair = f"link add to-{name} type veth peer name cable netns {self._namespace(name)}"
            self.run(HUB, "ip", *pair.split())
            self.run(HUB, "ip", "link", "set", f"to-{name}", "master", "switch", "up")
            self.run(name, "ip", "address", "add", f"192.0.2.{len(self._names)}/24", "dev", "cable")
            self.set_cable(name, up=True)
        words = ["nsenter", f"--net=/run/netns/{self._namespace(name)}"]
        if disk is None:
            return words
        disk.mkdir(parents=True, exist_ok=True)
        return [*words, "unshare", "--mount", "sh", "-c", _HIDE, str(self.folder), str(disk)]

    def run(self, name: str, *command: object, **options: Any) -> str:
        words = [*self.prefix(name), *map(str, command)]
        return str(
            subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout
        )

    def set_cable(self, name: str, *, up: bool) -> None:
        self.run(name, "ip", "link", "set", "cable", "up" if up else "down")

    def limit(self, name: str, rate: str | None) -> None:
        """What it sends, such as "8mbit"."""
        queue = ["tbf", "rate", rate, "burst", "64kb", "latency", "50ms"] if rate else ["pfifo"]
        self.run(name, "tc", "qdisc", "replace", "dev", "cable", "root", *queue)

    def mend(self) -> None:
        for name in self._names[1:]:
            self.set_cable(name, up=True)
            self.limit(name, None)
        self.set_bucket_fault("")

    def set_bucket_fault(self, fault: str) -> None:
        """As _faulty_proxy.py names them; empty for none."""
        (self.folder / "fault.draft").write_text(fault)
        (self.folder / "fault.draft").replace(self.folder / "fault")

    def start_bucket(self) -> None:
        """s3://bucket, unless it is there already."""
        if self._processes:
            return
        data = self.folder / "seaweed"
        data.mkdir()
        key = {"accessKey": CREDENTIALS["AWS_ACCESS_KEY_ID"], "secretKey": SECRET_KEY}
        identity = {
            "name": "ballast",
            "credentials": [key],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (data / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.set_bucket_fault("")
        weed = [
            *(
                "/proc/self/fd/0",
                "server",
                "-ip=127.0.0.1",
                f"-dir={data}",
                "-s3",
                f"-s3.config={data}/s3.json",
            ),
            *(
                "-s3.port.iceberg=0",
                "-master.peers=none",
                "-master.telemetry=false",
                "-volume.max=64",
            ),
            *("-master.volumeSizeLimitMB=4096", "-volume.minFreeSpace=1GiB"),
        ]
        proxy = [
            sys.executable,
            str(Path(__file__).with_name("_faulty_proxy.py")),
            HUB_ADDRESS,
            str(self.folder / "fault"),
        ]
        program = Path(shutil.which("weed") or "weed")
        with (self.folder / "seaweed.log").open("a") as log, program.open("rb") as opened:
            # SeaweedFS has sockets in /tmp, by which two of them would find each other. It is run
            # by descriptor, since it may be installed there too.
            for command in (
                ["unshare", "--mount", "sh", "-c", _HIDE, "/tmp", str(data), *weed],
                proxy,
            ):
                words = [*self.prefix(HUB), *command]
                self._processes.append(
                    subprocess.Popen(
                        words,
                        cwd=data,
                        env=plain_environment(),
                        stdin=opened,
                        stdout=log,
                        stderr=log,
                    )
                )

        def is_writable() -> bool:
            with contextlib.suppress(subprocess.CalledProcessError):
                self.rclone(
                    "copyto", data / "s3.json", "s3:bucket/first", stderr=subprocess.DEVNULL
                )
                return True
            return False

        # An early try would wait long for its next.
        until(lambda: "Start Seaweed S3" in (self.folder / "seaweed.log").read_text(), "SeaweedFS")
        until(is_writable, "SeaweedFS", 0.2)

    def rclone(self, *words: object, **options: Any) -> str:
        """On the hub, where the remote `s3:` is SeaweedFS itself."""
        remote = {
            "TYPE": "s3",
            "PROVIDER": "SeaweedFS",
            "ENV_AUTH": "true",
            "ENDPOINT": S3_ON_LOOPBACK,
        }
        environment = plain_environment() | CREDENTIALS | {"RCLONE_CONFIG": os.devnull}
        environment |= {f"RCLONE_CONFIG_S3_{key}": value for key, value in remote.items()}
        del environment["AWS_ENDPOINT_URL"]
        flags = ["--quiet", "--retries=1", "--low-level-retries=1"]
        return self.run(HUB, "rclone", *flags, *words, env=environment, **options)

    def _namespace(self, name: str) -> str:
        return f"ballast-{os.getpid()}-{self.folder.name}-{name}"

    def _add(self, name: str) -> None:
        subprocess.run(["ip", "netns", "add", self._namespace(name)], check=True)
        self._names.append(name)
        self.run(name, "ip", "link", "set", "lo", "up")

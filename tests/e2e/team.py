"""A server and its agents as separate programs, the way that a team runs them."""

import json
import socket
import subprocess

from tests.e2e.service import Ballast, until


def make_certificate(folder, *addresses):
    """Self-signed, so it is its own authority. Returns it and its key."""
    certificate, key = folder / "server.pem", folder / "server.key"
    names = ",".join(f"IP:{address}" for address in addresses)
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    command += " -subj /CN=ballast"
    subprocess.run(
        [
            *command.split(),
            "-addext",
            f"subjectAltName={names}",
            "-out",
            certificate,
            "-keyout",
            key,
        ],
        check=True,
        capture_output=True,
    )
    return certificate, key


class Team(Ballast):
    def __init__(self, folder):
        super().__init__(folder)
        self.storage = folder / "storage"
        self.addresses = None
        self.agents = {}
        self.agent_flags = []

    def serve(self, *flags, host="127.0.0.1"):
        ours, theirs = socket.socketpair()
        again = self.addresses or {"grpc_address": f"{host}:0", "http_address": f"{host}:0"}
        command = [
            *("ballast-server", "--database", self.home / "ballast.db", "--storage", self.storage),
            *("--listen", again["grpc_address"], "--http", again["http_address"]),
            f"--ready-fd={theirs.fileno()}",
        ]
        with ours, theirs:
            self.process = self._start(
                "server", [*self.prefix, *command, *flags], pass_fds=[theirs.fileno()]
            )
            theirs.close()
            line = ours.makefile().readline()
        assert line, (self.folder / "server.log").read_text()
        self.addresses = json.loads(line)
        self.env["BALLAST_SERVER"] = self.addresses["grpc_address"]
        self.env["BALLAST_TOKEN"] = (self.home / "token").read_text().strip()
        return self

    def join(self, name, slots=1, prefix=None, flags=()):
        token = self.folder / "agent.token"
        if not token.exists():
            token.write_text(self.token("nodes", "agent"))
        command = ["ballast-agent", "--server", self.env["BALLAST_SERVER"], "--token-file", token]
        command += [f"--name={name}", f"--cpu-slots={slots}", "--gpus=none", *self.agent_flags]
        command += [f"--scratch={self.folder / 'scratch'}"]
        self.agents[name] = self._start(name, [*(prefix or self.prefix), *command, *flags])
        until(lambda: self.node(name).get("state") == "READY", f"{name} to join")
        return self

    def token(self, user, role, *flags):
        return self("token", "create", "--user", user, "--role", role, *flags).stdout.strip()

    def node(self, name):
        return next((node for node in self.records("nodes") if node["name"] == name), {})

    def endpoint(self):
        return {"grpc": self.addresses["grpc_address"], "http": self.addresses["http_address"]}

    def stop_server(self):
        self.process.terminate()
        assert self.process.wait() == 0

    def close(self):
        for process in filter(None, [*self.agents.values(), self.process]):
            process.kill()
            process.wait()

    def _start(self, name, command, **options):
        with (self.folder / f"{name}.log").open("a") as log:
            return subprocess.Popen(command, env=self.env, stdout=log, stderr=log, **options)

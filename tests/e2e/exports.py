"""A job's exports, through gRPC alone."""

import base64
import filecmp
import json
import re
import subprocess
import zipfile

from tests.e2e.service import ROOT, until


def assert_same_folders(ours, theirs):
    names = sorted(path.name for path in theirs.iterdir())
    assert sorted(path.name for path in ours.iterdir()) == names
    # A model card tells of its own job.
    names.remove("README.md")
    assert filecmp.cmpfiles(ours, theirs, names, shallow=False)[0] == names


def unpack(archive):
    """Returns the one folder that it holds."""
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(archive.parent)
    return archive.with_suffix("")


class Exports:
    def __init__(self, job, token=None):
        self.job, self.service = job, job.ballast
        env = self.service.env
        self.server = env.get("BALLAST_SERVER") or self.service.endpoint()["grpc"]
        self.token = token or env.get("BALLAST_TOKEN") or (self.service.home / "token").read_text()

    def call(self, method, service="Coordinator", **request):
        """The answer, or the text of a refusal."""
        command = [
            *(*self.service.prefix, "grpcurl", "-plaintext", "-emit-defaults"),
            *("-import-path", ROOT / "proto", "-proto", f"ballast/v1/{service.lower()}.proto"),
            *("-H", f"authorization: Bearer {self.token.strip()}", "-d", json.dumps(request)),
            *(self.server, f"ballast.v1.{service}/{method}"),
        ]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            return result.stderr
        return result.stdout if method == "GetObject" else json.loads(result.stdout)

    def create(self, **options):
        return self.call("CreateExport", job_id=self.job.id, options=options)

    def all(self):
        return self.call("ListExports", job_id=self.job.id)["exports"]

    def wait(self, made, state="SUCCEEDED"):
        def reached():
            [now] = [each for each in self.all() if each["id"] == made["id"]]
            return now if now["state"] in (state, "SUCCEEDED", "FAILED") else None

        now = until(reached, f"the export to be {state}", 0.2)
        assert now["state"] == state, now["stateReason"]
        return now

    def fetch(self, made, index=0):
        file = made["files"][index]
        address = f"{made['folder']}/{file['path']}"
        pieces = self.call("GetObject", "Storage", address=address, bytes=file["bytes"])
        path = self.service.folder / made["id"] / file["path"]
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"".join(map(base64.b64decode, re.findall('"data": "(.*)"', pieces))))
        return path

    def unpack(self, made):
        return unpack(self.fetch(made))

"""Drives a site whose machines share no folder, from its laptop."""

import hashlib
from pathlib import Path

from bench._site import Site
from tests.e2e.service import Ballast, merged, until

ENDLESS = {"training": {"steps": 10**6}}
NO_CHECKPOINTS = {"checkpoint": {"every_steps": None}}


class Laptop(Ballast):
    def __init__(self, site: Site):
        super().__init__(site.folder)
        self.site, self.prefix, self.env = site, site.prefix, site.environment

    def join(self, *names, flags=(), **options):
        for name in names:
            self.site.join(name, *flags, **options)
        return self

    def own(self, spec, *changes):
        """`spec`, with its model and data on the laptop alone."""
        bring = self.site.bring
        files = {
            "model": {"path": bring(Path(spec["model"]["path"]))},
            "data": {"train": bring(Path(spec["data"]["train"]))},
        }
        for change in (files, *changes):
            spec = merged(spec, change)
        return spec

    def metrics(self):
        return self.site.metrics()

    def node(self, name):
        return next(node for node in self.records("nodes") if node["name"] == name)


def nodes_of(job):
    return [[rank["node"] for rank in ranks] for ranks in job.attempts("ranks")]


def after_more_steps(job, number):
    attempt = job.attempt(number)
    job.attempt(number, step=job.attempts("start_step")[number - 1] + 3)
    return attempt


def once_copied(job, attempt):
    """Waits until a snapshot that the attempt took is on two nodes."""
    job.attempt(attempt)
    start = job.attempts("start_step")[attempt - 1]
    until(lambda: job.show().get("copied", {}).get("step", 0) > start, "a copy")
    return job.attempt(attempt)


def assert_same_run(job, calm):
    """By the bytes that the store really holds."""
    assert job.rows() == calm.rows()
    ours, theirs = (job.ballast.site.outcome(job.id)["shards"], calm.state_bytes())
    assert ours == [hashlib.sha256(shard).hexdigest() for shard in theirs]

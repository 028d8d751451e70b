"""The monitoring files in deploy/, against Prometheus and a live job."""

import contextlib
import json
import math
import re
import shutil
import subprocess
import urllib.error
import urllib.parse
import urllib.request

import pytest

from tests.e2e.service import PATIENCE, ROOT, Ballast, listening_port, until

DEPLOY = ROOT / "deploy"
ALERTS = (DEPLOY / "alerts.yml").read_text()
DASHBOARD = json.loads((DEPLOY / "grafana-dashboard.json").read_text())
NAME = 'a "quoted\\" name\n'

needs_promtool = pytest.mark.skipif(
    not shutil.which("promtool"), reason="needs promtool: apt-get install prometheus"
)


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read().decode()


def promtool(*words, **options):
    result = subprocess.run(
        ["promtool", *words], capture_output=True, text=True, timeout=PATIENCE, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr


class Prometheus:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def api(self, path, **parameters):
        url = f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        return json.loads(fetch(url))["data"]

    def query(self, expression):
        """The labels and value of each sample that a graph would draw."""
        samples = self.api("query", query=expression)["result"]
        pairs = [(sample["metric"], float(sample["value"][1])) for sample in samples]
        return [(labels, value) for labels, value in pairs if math.isfinite(value)]

    def wait_for(self, expression):
        return until(lambda: self.query(expression), expression, 0.1)

    def ready(self):
        try:
            return fetch(f"{self.url}/-/ready")
        except urllib.error.HTTPError:
            return None


@contextlib.contextmanager
def scraping(folder, config, target):
    """Runs a shipped config, with another target and less time between scrapes."""
    text = re.sub(r"[\w.]+:7471", target, (DEPLOY / config).read_text())
    (folder / config).write_text(re.sub(r"\b\d+s\b", "1s", text))
    shutil.copy(DEPLOY / "alerts.yml", folder)
    if shutil.which("promtool"):
        promtool("check", "config", config, cwd=folder)
    command = ["prometheus", f"--config.file={config}", "--storage.tsdb.path=data"]
    with (folder / "prometheus.log").open("w") as log:
        process = subprocess.Popen(
            [*command, "--web.listen-address=127.0.0.1:0"], cwd=folder, stderr=log
        )
    try:
        prometheus = Prometheus(until(lambda: listening_port(process.pid), "Prometheus's port"))
        until(prometheus.ready, "Prometheus")
        yield prometheus
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def live(tmp_path_factory, text_spec):
    """Prometheus, and a job that has overflowed, saved, evaluated and restarted, and trains on."""
    ballast = Ballast(tmp_path_factory.mktemp("monitoring")).up()
    with (
        contextlib.closing(ballast),
        scraping(ballast.folder, "prometheus.yml", ballast.endpoint()["http"]) as prometheus,
    ):
        # A rate needs a sample from before the event.
        prometheus.wait_for("up == 1")
        spec = text_spec(
            name=NAME,
            resources={"ranks": 1},
            data={"validation_fraction": 0.05},
            training={"steps": 10**6, "batch_size": 4, "evaluate_every": 5},
            loss_scale={"initial": 2**30},
            checkpoint={"every_steps": 20},
        )
        job = ballast.submit(spec)
        ballast.submit(spec | {"resources": {"ranks": 1, "memory_per_rank": "1KiB"}}).wait("FAILED")
        first = job.attempt(1, step=1)
        until(job.checkpoints, "a checkpoint")
        first.kill(0)
        prometheus.wait_for("ballast_recovery_seconds_count > 0")
        yield prometheus, job


@needs_promtool
def test_each_alert_fires_when_it_should_and_only_then():
    promtool("check", "rules", DEPLOY / "alerts.yml")
    promtool("test", "rules", DEPLOY / "alerts_test.yml")
    cases = (DEPLOY / "alerts_test.yml").read_text()
    for alert in re.findall(r"- alert: (\w+)", ALERTS):
        assert f"alertname: {alert}, exp_alerts: []" in cases
        assert re.search(rf"alertname: {alert}\s+exp_alerts:\s+- ", cases)


def test_prometheus_follows_a_live_job(live):
    prometheus, job = live
    mine = f'{{job_id="{job.id}"}}'
    prometheus.wait_for(f"ballast_job_step{mine} > {job.show()['step']}")
    overflows = f"ballast_job_overflows_total{mine} > 0"
    until(lambda: prometheus.wait_for(overflows)[0][1] == job.show()["overflows"], "the count", 0.1)
    [(labels, _)] = prometheus.query(f"ballast_job_info{mine}")
    assert labels["name"] == NAME
    [(labels, restarts)] = prometheus.query(f"ballast_job_restarts_total{mine} > 0")
    assert (labels["cause"], restarts) == ("CRASH", 1)


@needs_promtool
def test_promtool_finds_no_fault_with_the_metrics(live):
    _, job = live
    promtool("check", "metrics", input=fetch(f"http://{job.ballast.endpoint()['http']}/metrics"))


def test_the_alerts_read_real_series_and_only_the_failed_job_raises_one(live):
    prometheus, job = live
    # The unit tests make their series up, so they would not notice a renamed one.
    for name in set(re.findall(r"ballast_\w+", ALERTS)):
        prometheus.wait_for(name)
    [(labels, _)] = prometheus.wait_for('ALERTS{alertstate="firing"}')
    assert labels["alertname"] == "BallastJobFailed"
    assert labels["job_id"] != job.id
    assert {rule["health"] for rule in prometheus.api("rules")["groups"][0]["rules"]} == {"ok"}


def test_every_dashboard_query_returns_data(live):
    prometheus, job = live
    [variable] = [item for item in DASHBOARD["templating"]["list"] if item["type"] == "query"]
    series, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert job.id in prometheus.api(f"label/{label}/values", **{"match[]": series})
    for panel in DASHBOARD["panels"]:
        for target in [] if panel["type"] == "row" else panel["targets"]:
            shown = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
            for choice in (job.id, variable["allValue"]):
                query = target["expr"].replace("$job", choice).replace("$__rate_interval", "1m")
                for labels, _ in prometheus.wait_for(query):
                    assert shown <= labels.keys(), panel["title"]

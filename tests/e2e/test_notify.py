"""Webhooks hear of ends, failures and recoveries, on hosts that the operator allows."""

import http.server
import json
import threading

import pytest

from tests.e2e.service import until

pytestmark = pytest.mark.service


class Hook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.answers.pop(0) if self.server.answers else 200
        self.server.posts.append((self.path, status, body["text"]))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hook():
    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        server.posts, server.answers = [], []
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_recovery_an_end_and_a_failure_are_each_posted_once(alone, hook, scripts):
    alone.up(f"--notify-host={hook.host}")
    hook.answers.append(503)
    notify = f"http://{hook.host}/services/s3cret"
    job = alone.train(scripts("assert ATTEMPT > 1", name="<!channel> & co", notify=notify))
    failed = alone.submit(scripts("sys.exit(3)", notify=notify, recovery={"max_restarts": 0}))
    until(lambda: len(hook.posts) == 4, "the posts")
    paths, statuses, texts = zip(*hook.posts, strict=True)
    assert (set(paths), statuses) == ({"/services/s3cret"}, (503, 200, 200, 200))
    assert texts[0] == texts[1]
    assert texts[1].startswith(f"&lt;!channel&gt; &amp; co ({job.id})")
    for text, words in zip(texts[1:], ("has recovered", "SUCCEEDED", failed.id), strict=True):
        assert words in text
    reader = alone.as_role("reader")
    assert "s3cret" not in alone("show", job.id, "--json", env=reader).stdout


def test_no_other_host_is_called_by_a_job_file_or_a_redirect(alone, hook, scripts):
    alone.env["BALLAST_NOTIFY_HOSTS"] = f"127.0.0.1:1,{hook.host}"
    alone.up()
    for host in (f"localhost:{hook.server_port}", f"{hook.host}@localhost:{hook.server_port}"):
        refusal = alone("submit", alone.write(scripts("pass", notify=f"http://{host}/")), status=2)
        assert "notify" in refusal.stderr
    hook.answers.append(302)
    job = alone.train(scripts("pass", notify=f"http://{hook.host}/s3cret"))
    [warning] = until(lambda: job.events("WARNING"), "a warning")
    assert warning == f"notify: {hook.host} did not take a message: it answered HTTP 302."
    assert len(hook.posts) == 1
    assert (
        "--notify-host"
        in job.resume(f"notify=http://localhost:{hook.server_port}/", status=2).stderr
    )

"""The Python client against real servers."""

import contextlib
import dataclasses
import os
import pickle
import select
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

import ballast as package
from ballast import Client
from tests.e2e.service import PATIENCE, until
from tests.e2e.team import make_certificate

# For a server with no agent, where it stays queued.
WAITING = {"model": {"path": "org/name"}, "data": {"train": "rows.jsonl"}, "training": {"steps": 1}}


@pytest.fixture
def connect(monkeypatch):
    """Makes a client from the variables that the command line has for a service."""
    with contextlib.ExitStack() as clients:

        def make(service, *arguments, **options):
            for name in ("HOME", "SERVER", "TOKEN", "CA_FILE", "INSECURE"):
                monkeypatch.setenv(f"BALLAST_{name}", service.env.get(f"BALLAST_{name}", ""))
            return clients.enter_context(Client(*arguments, **options))

        yield make


class Relay:
    """Passes a connection on to the server, and can lose the answers."""

    def __init__(self, address):
        self.server = address.split(":")
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.mute = False
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        # Until the listener is closed.
        with contextlib.suppress(OSError):
            while True:
                self.near = self.listener.accept()[0]
                self.mute = False
                # A client that writes to a cut connection resets it, and then needs a new one.
                with contextlib.suppress(ConnectionError):
                    self.pass_on(self.near)

    def pass_on(self, near):
        with near, socket.create_connection(self.server) as far:
            while data := (source := select.select([near, far], [], [])[0][0]).recv(65536):
                if source is near or not self.mute:
                    (far if source is near else near).sendall(data)

    def lose_the_answer(self, call, took_effect):
        with ThreadPoolExecutor() as pool:
            result = pool.submit(call)
            until(took_effect, "the server to act")
            assert not result.done()
            self.near.shutdown(socket.SHUT_RDWR)
            return result.result(PATIENCE)


def assert_same(record, printed):
    """A record says what `--json` does."""
    if dataclasses.is_dataclass(record):
        values = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
        assert {name for name, value in values.items() if value is not None} == set(printed)
        for name in set(printed) - {"spec"}:
            assert_same(values[name], printed[name])
    elif isinstance(record, list):
        for mine, theirs in zip(record, printed, strict=True):
            assert_same(mine, theirs)
    elif isinstance(record, datetime):
        assert record == datetime.fromisoformat(printed)
    else:
        assert record == type(record)(printed)


def test_a_job_is_paused_resumed_and_read_as_the_command_line_reads_it(
    ballast, connect, text_spec, monkeypatch
):
    monkeypatch.setattr("ballast._client._PAGE_SIZE", 4)
    client = connect(ballast)
    spec = text_spec(
        resources={"ranks": 1},
        data={"sequence_length": 8},
        training={"steps": 10**6, "batch_size": 1, "micro_batch_size": 1},
    )
    job = client.submit(spec, overrides={"name": "from Python"})
    with contextlib.closing(client.watch(job.id)) as updates:
        seen = next(update for update in updates if update.last_step)
    assert seen.last_step.step == seen.job.step > 0
    with pytest.raises(package.WaitTimeoutError, match=job.id):
        client.wait(job.id, timeout=0)
    with pytest.raises(package.FailedPreconditionError, match="nothing to resume"):
        client.resume(job.id)

    paused = client.pause(job.id)
    assert paused.state == "PAUSED"
    assert client.checkpoints(job.id)[-1].step == paused.step
    with pytest.raises(package.JobError, match=f"{job.id} PAUSED") as stop:
        client.wait(job.id, timeout=0)
    assert pickle.loads(pickle.dumps(stop.value)).job == paused
    with pytest.raises(package.InvalidArgumentError, match=r"training\.seed cannot change"):
        client.resume(job.id, overrides={"training.seed": 1})

    total = paused.step + 5
    client.resume(job.id, overrides={"training.steps": total})
    done = client.wait(job.id)
    assert (done.name, done.step) == ("from Python", total)
    assert [attempt.cause for attempt in done.attempts] == ["PAUSED", "COMPLETED"]
    assert [step.step for step in client.steps(job.id)] == list(range(1, total + 1))
    assert_same(done, ballast.records("show", job.id)[0])
    for kind in ("steps", "events", "checkpoints"):
        assert_same(getattr(client, kind)(job.id), ballast.records(kind, job.id))
    assert done in client.jobs(cause="paused")


def test_a_slow_reader_hears_the_end_of_a_job_that_has_stopped(ballast, connect):
    client = connect(ballast)
    job = client.submit({"command": ["sleep", "999"]})
    updates = client.watch(job.id, timeout=2)
    events = list(next(updates).events)
    assert client.cancel(job.id, timeout=sys.maxsize).state == "CANCELLED"
    time.sleep(2)  # Until the watch is overdue.
    *_, last = rest = list(updates)
    assert last.job.state == "CANCELLED"
    assert events + [event for update in rest for event in update.events] == client.events(job.id)


def test_a_failed_job_raises_with_its_reason_unless_told_not_to(ballast, connect, text_spec):
    client = connect(ballast)
    job = client.submit(text_spec(model={"lora": {"targets": ["q_prj"]}}))
    with pytest.raises(package.JobError, match=r"FAILED.*q_prj") as failure:
        client.wait(job.id)
    assert client.wait(job.id, check=False) == failure.value.job


def test_a_watch_misses_and_repeats_nothing_when_the_server_is_killed(team, connect):
    client = connect(team.serve())
    job = client.submit(WAITING)
    updates = client.watch(job.id)
    seen = [next(updates)]
    for restart in (team.process.kill, team.stop_server):
        restart()
        team.process.wait()
        team.serve()
        # These happen while the watcher is not connected.
        team("pause", job.id)
        team("resume", job.id)
        seen.append(next(updates))
    client.cancel(job.id)
    seen += updates
    assert [event for update in seen for event in update.events] == client.events(job.id)
    assert all(update.events for update in seen[:3])
    assert seen[-1].job.state == "CANCELLED"


def test_a_call_whose_answer_is_lost_takes_effect_once(team, connect):
    direct = connect(team.serve())
    relay = Relay(team.endpoint()["grpc"])
    client = connect(team, relay.address)
    assert client.jobs() == []
    connection = client._connection
    send = connection.call_once
    unanswered = {"CreateJob", "ResumeJob"}

    # The calls before these only read, and must be answered.
    def lose_first(method, *arguments, **fields):
        relay.mute = method in unanswered
        unanswered.discard(method)
        return send(method, *arguments, **fields)

    connection.call_once = lose_first
    job = relay.lose_the_answer(lambda: client.submit(WAITING), direct.jobs)
    assert [each.id for each in direct.jobs()] == [job.id]

    direct.pause(job.id)
    queued = lambda: direct.job(job.id).state == "QUEUED"  # noqa: E731
    assert relay.lose_the_answer(lambda: client.resume(job.id), queued).state == "QUEUED"
    assert sum("Resumed" in event.message for event in direct.events(job.id)) == 1
    relay.listener.close()


def test_a_request_id_makes_one_job_across_clients(team, connect):
    first = connect(team.serve()).submit(WAITING, request_id="nightly-7")
    assert connect(team).submit(WAITING, request_id="nightly-7").id == first.id
    with pytest.raises(package.AlreadyExistsError, match=first.id):
        connect(team).submit(WAITING, overrides={"priority": 1}, request_id="nightly-7")


def test_jobs_are_filtered_and_paged(team, connect, monkeypatch):
    monkeypatch.setattr("ballast._client._PAGE_SIZE", 2)
    client = connect(team.serve())
    jobs = [client.submit(WAITING | {"name": name}) for name in "ababa"][::-1]
    client.cancel(jobs[1].id)

    def found(**filters):
        return [[job.id for job in jobs].index(job.id) for job in client.jobs(**filters)]

    assert found() == [0, 1, 2, 3, 4]
    assert found(limit=3) == [0, 1, 2]
    assert found(limit=0) == found(user="nobody") == found(cause="CRASH") == []
    assert found(name="a") == [0, 2, 4]
    assert found(state="cancelled") == [1]
    assert found(since=jobs[2].create_time) == [0, 1, 2]
    with pytest.raises(package.InvalidArgumentError, match="Choose from QUEUED"):
        client.jobs(state="done")


def test_refusals_have_types(team, connect):
    client = connect(team.serve("--max-queued-jobs=1"))
    client.submit(WAITING)
    with pytest.raises(package.ResourceExhaustedError):
        client.submit(WAITING)
    with pytest.raises(package.NotFoundError, match="job-none"):
        client.wait("job-none")
    with pytest.raises(package.UnauthenticatedError):
        connect(team, token="wrong").jobs()
    with pytest.raises(package.InvalidArgumentError, match="one line"):
        connect(team, token="two\nlines")
    with pytest.raises(package.PermissionDeniedError):
        connect(team, token=team.token("ann", "reader") + "\n").submit(WAITING)
    team.stop_server()
    with pytest.raises(package.UnavailableError, match=r"(?s)No answer.*request_id="):
        connect(team, patience=0).submit(WAITING)


def test_abandoned_watches_free_their_place(team, connect):
    client = connect(team.serve())
    job = client.submit(WAITING)
    watches = [client.watch(job.id) for _ in range(129)]
    with pytest.raises(package.ResourceExhaustedError):
        list(map(next, watches))
    for watch in watches:
        watch.close()

    def admitted():
        with contextlib.suppress(package.ResourceExhaustedError):
            return next(client.watch(job.id))

    assert until(admitted, "a free place").job.id == job.id


def test_tls_is_used_as_the_command_line_uses_it(team, connect, tmp_path):
    certificate, key = make_certificate(tmp_path, "127.0.0.1")
    team.serve("--tls-cert", certificate, "--tls-key", key)
    assert connect(team, ca_file=certificate).jobs() == []
    with pytest.raises(package.UnavailableError, match="agree about TLS"):
        connect(team, patience=0).jobs()
    with pytest.raises(package.InvalidArgumentError, match="not a PEM file"):
        connect(team, ca_file=team.home / "token")
    team.env["BALLAST_CA_FILE"] = str(certificate)
    assert connect(team).jobs() == []
    team.env["BALLAST_INSECURE"] = "1"
    with pytest.raises(package.UnavailableError):
        connect(team, patience=0).jobs()


def test_a_token_goes_beyond_loopback_only_under_tls(team, connect):
    # Nothing is sent before a first call.
    def uses_tls(address):
        return connect(team, address)._connection._server.tls

    assert not any(map(uses_tls, ["localhost:7470", "127.0.0.2:7470", "[::1]:7470"]))
    assert all(map(uses_tls, ["192.0.2.1:7470", "localhost.example:7470", "[2001:db8::1]:7470"]))


def test_a_call_starts_the_local_service_but_a_watch_does_not_undo_down(
    alone, connect, monkeypatch
):
    client = connect(alone)
    with monkeypatch.context() as bare:
        bare.setenv("PATH", os.devnull)
        with pytest.raises(package.UnavailableError, match="not on PATH"):
            client.jobs()
    # A service that was killed leaves its endpoint behind.
    alone.up().process.kill()
    alone.process.wait()
    # A command needs no preparing, which could fail and end the watch.
    job = client.submit({"command": ["true"], "resources": {"device": "cpu", "ranks": 60000}})
    updates = client.watch(job.id)
    next(updates)
    alone("down")
    with pytest.raises(package.UnavailableError, match="was stopped"):
        list(updates)
    assert client.job(job.id).id == job.id


def test_a_days_experiments_take_jobs_and_return_what_the_command_line_prints(
    ballast, connect, text_spec, tmp_path
):
    client = connect(ballast)
    spec = text_spec(
        labels={"from": "python"},
        resources={"ranks": 1},
        data={"validation_fraction": 0.05},
        training={"steps": 4, "samples": ["The"], "sample_tokens": 2},
    )
    assert client.check(spec)["parameters"] == ballast.check(spec)["parameters"]
    grid = {"sweep": {"grid": {"optimizer.learning_rate": [1e-5, 3e-3]}}}
    sweep = client.wait_for_sweep(client.submit_sweep(spec | grid))
    best, other = client.jobs(sweep=sweep, sort="validation_loss")
    assert (best.id, client.sweeps()[0]) == (sweep.best_job_id, sweep)
    fork = client.wait(client.fork(best, step=2, overrides={"optimizer.learning_rate": 1e-2}))
    comparison = client.compare(best, fork.id)
    assert "optimizer.learning_rate" in [each.field for each in comparison.differences]
    assert comparison.partings[0].step == 3
    assert [row.loss for row in client.steps(fork)[:2]] == [r.loss for r in client.steps(best)[:2]]
    assert client.rows(fork, 3) == client.rows(best, 3) != client.rows(best, 2)
    assert client.evaluations(fork)[-1].samples[0].prompt == "The"
    assert client.logs(fork) == ballast("logs", fork.id, "--attempt=2", "--rank=0").stdout != ""
    client.label(fork, {"keep": 1, "from": None})
    assert [job.id for job in client.jobs(labels={"keep": 1}, where="step=4")] == [fork.id]
    assert (client.export(fork, tmp_path / "model") / "model.safetensors").exists()
    with pytest.raises(package.BallastError, match="empty"):
        client.export(fork, tmp_path / "model")
    client.delete(other)
    assert [job.id for job in client.jobs(labels={"from": "python"})] == [best.id]
    with pytest.raises(package.InvalidArgumentError, match="No file matches"):
        client.submit(spec, overrides={"data.train": tmp_path / "typo.txt"})

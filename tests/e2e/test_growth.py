"""Nothing grows without end, and every log can be read."""

from tests.e2e.service import until


def test_the_cache_keeps_to_its_size_and_a_job_outlives_its_entry(alone, text_spec, tmp_path):
    alone.up("--cache-size=1MB")
    jobs = []
    for letter in "abc":
        (text := tmp_path / f"{letter}.txt").write_text(letter * 100_000)
        jobs.append(alone.train(text_spec(data={"train": text}, training={"steps": 1})))
    entries = list(alone.home.glob("jobs/cache/tokens-*/tokens.ids"))
    assert sorted(entry.read_bytes()[:1] for entry in entries) == [b"b", b"c"]
    jobs[0].resume("training.steps=2")
    jobs[0].wait()


def test_a_node_that_is_gone_can_be_forgotten_and_can_come_back(team):
    team.serve().join("a").join("b")
    assert "is connected" in team("forget", "a", status=2).stderr
    team.agents["a"].kill()
    until(lambda: team.node("a")["state"] == "DISCONNECTED", "it to be missed")
    team("forget", "a")
    assert 'node="a"' not in repr(team.metrics())
    team.stop_server()
    team.serve()
    assert [node["name"] for node in team.records("nodes")] == ["b"]
    assert "There is no node" in team("forget", "a", status=2).stderr
    team.join("a")


def test_logs_show_what_preparation_and_rescue_wrote(ballast, text_spec):
    # The submitter's settings for the hub apply. Nothing is cached, and nothing is to be fetched.
    file = ballast.write(text_spec(model={"path": "org/model"}, recovery={"max_restarts": 0}))
    hub = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(ballast.folder / "empty")}
    job = ballast.job_in(ballast("submit", file, env=hub).stdout).wait("FAILED")
    assert "[preparation] Could not prepare the job" in ballast("logs", job.id).stdout

    job = ballast.submit(text_spec(training={"steps": 10**6}))
    job.attempt(1, step=5)
    ballast("cancel", job.id)
    [line] = [each["line"] for each in ballast.records("logs", job.id) if "source" in each]
    assert f"Saved step {job.checkpoints()[0]['step']}" in line

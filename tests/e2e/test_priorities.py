"""Who runs first, and who makes way."""

from tests.e2e.service import merged, until


def test_a_preempted_job_loses_no_step_and_ends_bit_identical(
    alone, moving_spec, calm_run, text_spec
):
    low = alone.up(cpu_slots=2).submit(merged(moving_spec, {"checkpoint": {"every_steps": None}}))
    low.attempt(1, step=1)
    high = alone.train(text_spec(priority=1))
    low.wait().assert_same_run_as(calm_run)
    first, second = low.show()["attempts"]
    assert (first["cause"], low.show()["restarts"]) == ("PREEMPTED", 0)
    assert f"to make way for {high.id}" in first["detail"]
    assert second["start_step"] == first["end_step"]
    assert alone.metrics()["ballast_queue_wait_seconds_count"] == 3


def test_a_small_job_fills_a_gap_but_cannot_starve_the_large_one(alone, text_spec):
    def endless(ranks):
        return alone.submit(text_spec(resources={"ranks": ranks}, training={"steps": 10**6}))

    alone.up(cpu_slots=2)
    holder = endless(1)
    holder.attempt(1)
    large = alone.submit(text_spec())
    until(lambda: large.show()["state_reason"] == "Waiting for 2 CPU slots to be free.", "a queue")
    small = endless(1)
    small.attempt(1, step=1)
    assert large.metric("ballast_job_queued_seconds") > 0
    alone("cancel", holder.id)
    large.wait()
    small.attempt(2)
    assert small.causes()[0] == "PREEMPTED"


def test_equals_go_by_the_slots_that_their_user_holds(team, text_spec):
    team.serve().join("n", 2)
    admin = team.env["BALLAST_TOKEN"]
    tokens = {user: team.token(user, "submitter") for user in ("ann", "bob")}

    def submit(user, state):
        team.env["BALLAST_TOKEN"] = tokens[user]
        job = team.submit(text_spec(resources={"ranks": 1}, training={"steps": 10**6}))
        until(lambda: job.events("PREPARED") and job.show()["state"] == state, state)
        return job

    _, second = submit("ann", "RUNNING"), submit("ann", "RUNNING")
    older, newer = submit("ann", "QUEUED"), submit("bob", "QUEUED")
    team.env["BALLAST_TOKEN"] = admin
    team("cancel", second.id)
    newer.attempt(1)
    assert older.causes() == []

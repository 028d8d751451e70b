"""The real server's page, in headless Chromium."""

import contextlib
import re

import pytest

from tests.e2e.browser import Tab
from tests.e2e.page import (
    HOSTILE,
    assert_clean,
    export_on_page,
    open_form,
    origin,
    retype,
    token,
    visit,
)
from tests.e2e.service import Job, merged, until
from tests.e2e.test_logged import logging

STEPS = 30


@pytest.fixture(scope="module")
def restarted(ballast, moving_spec):
    """A job that overflowed, and lost rank 1 to a kill."""
    changes = {
        "name": HOSTILE,
        "data": {"validation_fraction": 0.1},
        "training": {"steps": STEPS, "evaluate_every": 10},
        "checkpoint": {"every_steps": 8, "keep": 100, "keep_best": 0},
    }
    job = ballast.submit(merged(moving_spec, changes))
    attempt = job.attempt(1)
    attempt.freeze_when(lambda saves: saves.get(8))
    attempt.kill(1)
    return job.wait()


def marks(tab, plot, kind):
    """The steps of the marks of that kind, each of which must be drawn."""
    trace = f"node.data.find((trace) => trace.uid === '{kind}')"
    [steps] = tab.each(f"figure.{plot} .js-plotly-plot", f"{trace}.x")
    lines = kind == "restart"
    steps = steps[:: 3 if lines else 1]
    drawn = f"figure.{plot} .trace{kind} {'.js-line' if lines else '.point'}"
    assert len(tab.each(drawn, "1")) == len(steps)
    return steps


def test_plots_mark_overflows_the_restart_and_checkpoints(tab, ballast, restarted):
    visit(tab, ballast, f"jobs/{restarted.id}")
    tab.wait_for("figure.grad_norm .traceline")
    overflowed = [row["step"] for row in restarted.steps() if row["overflows"]]
    assert overflowed
    for plot in ("loss", "loss_scale", "grad_norm"):
        assert tab.each(f"figure.{plot} .traceline .js-line", "node.getTotalLength() > 500") == [
            True
        ]
        assert marks(tab, plot, "overflow") == overflowed
        assert marks(tab, plot, "restart") == restarted.attempts("start_step")[1:]
        assert marks(tab, plot, "checkpoint") == [c["step"] for c in restarted.checkpoints()]
    assert len(tab.texts("figure.loss .tracevalidation .point")) == 4  # With the baseline.
    assert_clean(tab, ballast)


def test_pointing_reads_out_a_step_and_dragging_zooms(tab, ballast, restarted):
    visit(tab, ballast, f"jobs/{restarted.id}")
    tab.point_at("figure.loss .nsewdrag", 20 / STEPS)
    row = restarted.steps()[19]
    read_out = tab.wait_for(".read-out", "Step 20")
    assert f"{row['loss']:#.4g}" in read_out
    assert f"{row['validation_loss']:#.4g}" in read_out

    tab.drag("figure.loss .nsewdrag", 12.5 / STEPS, 19.5 / STEPS)
    tab.wait_for(".zoom", "Steps 12")
    assert marks(tab, "loss", "checkpoint") == [16]
    tab.click(".zoom button")
    tab.wait_for(".zoom", "Drag to zoom")
    tab.evaluate("document.querySelector('.plot-area').focus()")
    for step in (STEPS, STEPS - 1):
        tab.call("Input.dispatchKeyEvent", type="keyDown", key="ArrowLeft")
        tab.wait_for(".read-out", f"Step {step}")
    assert_clean(tab, ballast)


def test_story_names_the_culprit_and_leads_to_its_log(tab, ballast, restarted):
    visit(tab, ballast, f"jobs/{restarted.id}")
    crash = restarted.show()["attempts"][0]
    story = tab.wait_for(".attempt", "Attempt 1")
    assert tab.texts(".attempt .badge") == ["Completed", "Crash"]
    assert "Rank 1 was killed by SIGKILL" in story
    assert f"Rank 1, on {crash['ranks'][1]['node']}" in story
    assert crash["action"] in story
    assert re.search(rf"Cost\s+{crash['lost_steps']} steps? and [\d.]+ s", story)
    assert tab.texts(".attempt pre") == [crash["last_lines"]]
    tab.wait_for(".events", "Attempt 1 ended (CRASH)")

    tab.wait_for("figure")  # Until then, what lies below the plots may move.
    tab.click(".attempt.bad button")
    log = ballast("logs", restarted.id, "--attempt=1", "--rank=1").stdout
    assert tab.wait_for(".log pre", "Rank 1 of 2") == log
    tab.click("button[name=Checkpoints]")
    tab.wait_for(".checkpoints", restarted.checkpoints()[-1]["path"])
    assert_clean(tab, ballast)


def test_hostile_name_stays_text(tab, ballast, restarted):
    visit(tab, ballast, "jobs")
    link = f'a[href="#/jobs/{restarted.id}"]'
    assert tab.wait_for(link) == HOSTILE
    tab.click(link)
    assert tab.wait_for(".headline h1") == HOSTILE
    assert tab.evaluate("document.title").startswith(HOSTILE)
    tab.wait_for("figure")
    tab.click("button[name=Spec]")
    tab.wait_for(".spec", HOSTILE)
    assert tab.evaluate("document.querySelector('main img, main script') === null")
    assert_clean(tab, ballast)


def test_filters_narrow_the_list_and_outlast_a_visit_to_a_job(tab, ballast, restarted):
    visit(tab, ballast, "jobs?state=SUCCEEDED&cause=CRASH&since=2020-01-01")
    until(lambda: tab.each("[name=cause]", "node.value") == ["CRASH"], "the filters")
    tab.type("[name=name]", HOSTILE[:9])
    tab.wait_for(".jobs", "No job matches.")
    tab.call("Input.insertText", text=HOSTILE[9:])
    tab.click(".jobs a")
    tab.wait_for(".facts", restarted.id)
    tab.evaluate("history.back()")
    tab.wait_for(".jobs", restarted.id)
    assert tab.each("[name=name]", "node.value") == [HOSTILE]
    assert len(tab.texts(".jobs tbody tr")) == 1
    assert_clean(tab, ballast)


def test_nodes_are_listed(tab, ballast):
    visit(tab, ballast, "nodes")
    [node] = ballast.records("nodes")
    row = tab.wait_for(".nodes tbody tr", node["name"])
    assert "Ready" in row
    assert f"of {node['cpu_slots']}" in row
    assert_clean(tab, ballast)


def test_narrow_window_does_not_scroll_sideways(tab, ballast, restarted):
    tab.resize(360, 740)
    visit(tab, ballast, "jobs")
    places = {"jobs": ".jobs td", "nodes": ".nodes td", f"jobs/{restarted.id}": "figure"}
    places["submit"] = "form.submit"
    for place, content in places.items():
        tab.open(f"{origin(ballast)}#/{place}")
        tab.wait_for(content)
        assert not any(tab.each("html, .card", "node.scrollWidth > node.clientWidth")), place


def test_nothing_shows_without_the_right_token(tab, ballast, restarted):
    tab.open(f"{origin(ballast)}#/jobs/{restarted.id}")
    tab.wait_for("h1", "Sign in")
    assert not any("/api/" in url for url in tab.requests())

    def sign_in(secret):
        tab.type(".sign-in input", secret)
        tab.click(".sign-in button")

    def token_of(role):
        return ballast("token", "create", "--user=browser", f"--role={role}").stdout.strip()

    for secret, status in [("wrong", "401"), (token_of("agent"), "403")]:
        sign_in(secret)
        tab.wait_for(".refusal")
        assert status in tab.errors()[-1]
        assert restarted.id not in tab.evaluate("document.body.textContent")

    sign_in(token_of("reader"))
    tab.wait_for(".facts", restarted.id)
    tab.wait_for("figure")
    tab.click("button[name=Rows]")
    tab.wait_for(".rows .empty", "submitter")
    tab.click("#sign-out")
    tab.wait_for("h1", "Sign in")
    assert restarted.id not in tab.evaluate("document.body.textContent")
    assert tab.evaluate("sessionStorage.length") == 0


def test_signing_in_leaves_no_token_in_the_history_and_a_link_cannot_do_it(tab, ballast):
    visit(tab, ballast, "nodes")
    visited = [entry["url"] for entry in tab.call("Page.getNavigationHistory")["entries"]]
    assert not any(token(ballast) in url for url in [*visited, *tab.requests()])
    # The second comes before the page has heard of the first.
    tab.evaluate(f"location.hash = '#/sweeps'; location.hash = '#token={token(ballast)}'")
    tab.evaluate("addEventListener('message', () => (window.heard = true)); postMessage('')")
    until(lambda: tab.evaluate("window.heard"), "the page's events")
    tab.wait_for(".refusal", "stays in the browser's history")
    assert tab.evaluate("sessionStorage.length") == 0


def test_live_page_keeps_selection_and_says_when_the_server_goes(tab, alone, text_spec):
    job = alone.up().submit(text_spec(resources={"ranks": 1}, training={"steps": 1_000_000}))
    visit(tab, alone, f"jobs/{job.id}")
    tab.wait_for("figure.loss")
    tab.evaluate("""
        document.querySelector(".attempt button").focus();
        getSelection().selectAllChildren(document.querySelector(".facts code"));
        scrollTo(0, 100);
    """)
    curve = tab.each("figure.loss .traceline .js-line", "node.outerHTML")
    until(
        lambda: tab.each("figure.loss .traceline .js-line", "node.outerHTML") != curve,
        "new steps",
        0.1,
    )
    kept = "[getSelection().toString(), document.activeElement.innerText, scrollY]"
    assert tab.evaluate(kept) == [job.id, "Log", 100]
    assert_clean(tab, alone)

    alone.close()
    tab.wait_for("#problem", "The server is unreachable.")
    assert tab.texts(".facts code") == [job.id]


def test_a_command_job_shows_its_command_and_traceback_and_hides_its_env(tab, ballast, scripts):
    spec = scripts(
        "assert ATTEMPT > 1, sys.argv[1]; print('all is well')", env={"API_KEY": "s3cret"}
    )
    spec["command"].append(HOSTILE)
    job = ballast.train(spec)
    visit(tab, ballast, f"jobs/{job.id}")
    tab.wait_for(".facts", f'script0.py "{HOSTILE}"')
    tab.wait_for(".attempt pre", f"AssertionError: {HOSTILE}")
    tab.wait_for(".plots", "The command has reported no step.")
    assert not re.search("undefined|NaN|Step 0", tab.wait_for("main", job.id))
    tab.click("button[name=Spec]")
    assert "s3cret" not in tab.wait_for(".spec", "API_KEY")
    tab.click("button[name=Log]")
    tab.wait_for("main", "all is well")
    assert_clean(tab, ballast)


def test_a_scripts_own_values_are_plotted_by_name(tab, ballast, scripts):
    name = HOSTILE[:40]
    job = logging(ballast, scripts, (1, {name: 5, "reward": 1}), (2, {}), (3, {"reward": 0.25}))
    visit(tab, ballast, f"jobs/{job.id}")
    tab.wait_for("figure.chosen h3", name)
    assert tab.each("select[name=logged]", "[...node.options].map(o => o.text)") == [
        [name, "reward"]
    ]
    tab.each("select[name=logged]", "(node.value = 'reward') && node.onchange()")
    tab.wait_for("figure.chosen .latest", "0.25")
    assert tab.each("figure.chosen .js-plotly-plot", "node.data[0].y") == [[1, None, 0.25]]
    assert_clean(tab, ballast)


@pytest.fixture(scope="module")
def swept(ballast, text_spec):
    spec = text_spec(
        name="page/sweep 100%",
        labels={"page": HOSTILE},
        resources={"ranks": 1},
        data={"validation_fraction": 0.05},
        training={
            "steps": 6,
            "batch_size": 2,
            "precision": "fp32",
            "samples": [HOSTILE],
            "sample_tokens": 3,
        },
        sweep={"grid": {"optimizer.learning_rate": [1e-5, 1e-3, 3e-3]}, "halving": {}},
    )
    return ballast.records("sweep", ballast.write(spec))[0]


def curves(tab, plot):
    """By job, the points of that overlaid plot, each of which must be drawn."""
    tab.wait_for(f".overlay .{plot} .js-line")
    [traces] = tab.each(
        f".overlay .{plot} .js-plotly-plot", "node.data.map(t => [t.uid, t.x, t.y])"
    )
    assert len(tab.each(f".overlay .{plot} .js-line", "1")) == len(traces)
    return {job: list(zip(steps, values, strict=True)) for job, steps, values in traces}


def test_a_printed_link_opens_its_job_signed_in_and_works_once(tab, ballast, restarted):
    link = ballast("page", restarted.id).stdout.strip()
    tab.open(link)
    tab.wait_for(".facts", restarted.id)
    assert tab.evaluate("location.hash") == f"#/jobs/{restarted.id}"
    assert token(ballast) not in tab.evaluate("JSON.stringify(sessionStorage)")
    assert_clean(tab, ballast)
    tab.click("#sign-out")
    tab.open(link)
    tab.wait_for(".refusal", "has been used")


def test_rate_throughput_and_a_smoothed_loss_are_plotted(tab, ballast, restarted):
    visit(tab, ballast, f"jobs/{restarted.id}")
    tab.wait_for("figure.tokens_per_second .traceline")

    def values(plot, uid):
        return tab.each(
            f"figure.{plot} .js-plotly-plot", f"node.data.find(t => t.uid === '{uid}').y"
        )[0]

    assert values("learning_rate", "line") == pytest.approx(restarted.column("learning_rate"))
    rates = [int(row["tokens"]) / row["seconds"] for row in restarted.steps()]
    assert values("tokens_per_second", "line") == pytest.approx(rates)
    tab.each("[name=smoothing]", "(node.value = 0.5) && node.oninput()")
    first, second = restarted.column("loss")[:2]
    assert values("loss", "smoothed")[:2] == pytest.approx([first, (first + 2 * second) / 3])
    assert f"{restarted.show()['results']['validation_loss']:#.4g}" in tab.texts(".tile")[0]


def test_jobs_are_found_by_label_sorted_by_result_and_compared(tab, ballast, swept):
    ids = [trial["job_id"] for trial in swept["trials"]]
    visit(tab, ballast, "jobs?labels=page&where=step<6&order_by=validation_loss")
    until(lambda: tab.texts(".jobs code") == ids[1:], "the two that lost")
    tab.click(".jobs .label")
    until(lambda: len(tab.texts(".jobs code")) == 3, "all with that label")
    for job in ids[:2]:
        tab.click(f"[data-key={job}] input")
    tab.click("button.compare")
    assert "0.003" in tab.wait_for(".differences", "optimizer.learning_rate")
    assert tab.texts(".results strong")[0] == f"{swept['trials'][0]['value']:#.4g}"
    tab.wait_for(".partings", "part at step 1.")
    assert curves(tab, "validation_loss") == {
        job: [(each["step"], each["loss"]) for each in ballast.records("evaluations", job)]
        for job in ids[:2]
    }
    assert_clean(tab, ballast)


def test_a_sweep_leads_to_its_best_job_with_its_samples_and_rows(tab, ballast, swept):
    visit(tab, ballast, "sweeps/page/sweep 100%")
    tab.wait_for(".trials", "Paused after round 1")
    tab.click("#menu [href='#/sweeps']")
    tab.click(f".sweeps [data-key={swept['id']}] a")
    assert sorted(map(len, curves(tab, "loss").values())) == [2, 2, 6]
    tab.click(".trials a")
    tab.wait_for(".facts", swept["best_job_id"])
    tab.wait_for("figure")
    tab.click("button[name=Samples]")
    assert tab.wait_for(".samples .prompt") == HOSTILE
    assert tab.texts(".samples td:first-child") == ["6", "3", "2", "Baseline"]
    tab.click("button[name=Rows]")
    rows = ballast.records("rows", swept["best_job_id"])
    assert f"text.txt:{rows[0]['line']}" in tab.wait_for(".rows li")
    assert tab.each(".rows pre", "node.textContent") == [
        "".join(p["text"] for p in row["pieces"]) for row in rows
    ]
    assert tab.evaluate("document.querySelector('main img, main script') === null")
    assert_clean(tab, ballast)


def fork_on_page(tab, step, changes):
    open_form(tab, "Fork")
    retype(tab, ".fork input", str(step))
    retype(tab, ".fork textarea", changes)
    tab.click(".fork button")


def test_a_fork_made_on_the_page_is_the_one_that_the_command_makes(tab, ballast, restarted):
    tab.open(ballast("page", restarted.id).stdout.strip())
    for step, changes, refusal in [
        (STEPS + 1, " ", f"has steps 0 to {STEPS}"),
        (27, "lr=1e-4", "learning_rate"),
        (27, "training.seed=5", "training.seed"),
        (27, "data.validation=[more.txt]", "absolute"),
    ]:
        fork_on_page(tab, step, changes)
        tab.wait_for(".fork .refusal", refusal)
        assert tab.each(".fork textarea", "node.value") == [changes]

    fork_on_page(tab, 27, " name=from the page \n\noptimizer.learning_rate=1e-4\n")
    tab.wait_for("h1", "from the page")
    assert "at step 27" in tab.wait_for(".facts", "Forked from")
    ours = Job(ballast, tab.evaluate("location.hash").removeprefix("#/jobs/")).wait()
    assert ours.column("loss")[-1] != restarted.column("loss")[-1]
    ours.assert_same_run_as(restarted.fork(27, "optimizer.learning_rate=1e-4").wait())


def test_labels_are_edited_and_those_that_were_not_touched_stay(tab, ballast, restarted):
    job = restarted.fork(STEPS).wait()
    ballast("label", job.id, "kept=1", "dropped=2", "changed=3", "lines=a\nb=c")
    visit(tab, ballast, f"jobs/{job.id}")
    open_form(tab, "Labels")
    area = "form.labels textarea"
    until(lambda: tab.each(area, "node.value") == ["changed=3\ndropped=2\nkept=1"], "the labels")
    retype(tab, area, "kept")
    tab.click("form.labels button")
    tab.wait_for("form.labels .refusal", "kept: write it as NAME=VALUE")

    ballast("label", job.id, "kept=by another", "meanwhile=4")
    tab.wait_for(".label", "meanwhile=4")
    retype(tab, area, f"kept=1\n changed = {HOSTILE}\n\nempty=")
    tab.click("form.labels button")
    tab.wait_for(".label", HOSTILE)
    assert job.show()["spec"]["labels"] == {
        "kept": "by another",
        "changed": HOSTILE,
        "empty": "",
        "lines": "a\nb=c",
        "meanwhile": "4",
    }
    assert_clean(tab, ballast)


def test_the_page_changes_only_what_its_token_or_link_may(browser, ballast, swept):
    ids = [trial["job_id"] for trial in swept["trials"]]
    before = ballast.records("jobs")

    def link_of(role):
        return ballast("page", env=ballast.as_role(role)).stdout.strip()

    [in_passing] = re.findall(r"http://\S+", ballast("compare", *ids).stdout)
    for link, refusal, may_fork in [
        (in_passing, "only for reading", False),
        (link_of("reader"), "needs the role submitter", False),
        (link_of("submitter"), "Only they or an admin", True),
    ]:
        with contextlib.closing(Tab(browser)) as tab:
            tab.open(link)
            tab.wait_for("#sign-out")
            tab.open(f"{origin(ballast)}#/jobs/{ids[0]}")
            open_form(tab, "Labels")
            retype(tab, "form.labels textarea", "mine=now")
            tab.click("form.labels button")
            tab.wait_for("form.labels .refusal", refusal)
            fork_on_page(tab, 1, "priority=5")
            tab.wait_for(".fork .refusal", "the token allows at most 0" if may_fork else refusal)
            export_on_page(tab)
            tab.wait_for(".export .refusal", refusal)
            tab.open(f"{origin(ballast)}#/submit")
            tab.type("[name=text]", "{command: [hostname], workdir: /, priority: 5}")
            tab.click(".submit button")
            tab.wait_for(".submit .refusal", "the token allows at most 0" if may_fork else refusal)
    assert ballast.records("jobs") == before

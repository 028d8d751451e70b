"""A script's own values, in `steps`, the client and Prometheus."""

import csv
import io
import json

from ballast import Client

ODD = '=a,"b"\\ é'
LOGS = """
link = Link()
link.begin()
for step, logged in json.loads(os.environ["ROWS"]):
    link.say(progress={"state": {"step": step}, "step": {"loss": step, "logged": logged}})
"""


def logging(ballast, scripts, *rows):
    return ballast.train(scripts(LOGS, env={"ROWS": json.dumps(rows)}))


def test_values_reach_every_view_exactly_and_names_stay_text(ballast, scripts):
    job = logging(
        ballast, scripts, (1, {"loss": 0.1}), (1, {ODD: 1e-300}), (2, {}), (3, {"loss": 3})
    )
    expected = [{"loss": 0.1, ODD: 1e-300}, {}, {"loss": 3}]
    assert job.column("logged") == expected
    assert job.show()["logged"] == {"loss": 3, ODD: 1e-300}
    assert f"{ODD}=1e-300 loss=0.1" in ballast("steps", job.id).stdout
    rows = list(csv.DictReader(io.StringIO(ballast("steps", job.id, "--csv").stdout)))
    assert [(row["loss"], row["logged.loss"], row[f"logged.{ODD}"]) for row in rows] == [
        ("1", "0.1", "1e-300"),
        ("2", "", ""),
        ("3", "3", ""),
    ]
    assert job.metric("ballast_job_logged", metric="loss") == 3
    assert (
        job.metric("ballast_job_logged", metric=json.dumps(ODD, ensure_ascii=False)[1:-1]) == 1e-300
    )
    with Client(
        ballast.endpoint()["grpc"], token=(ballast.home / "token").read_text().strip()
    ) as client:
        assert [step.logged for step in client.steps(job.id)] == expected


def test_what_is_past_a_limit_is_left_out_and_the_row_stays(ballast, scripts):
    many = {f"n{number:02}": number for number in range(70)}
    job = logging(
        ballast, scripts, (1, {"x" * 65: 1, "a\nb": 1, "nan": "NaN"}), (2, many), (3, many)
    )
    assert job.column("loss") == [1, 2, 3]
    assert [len(logged) for logged in job.column("logged")] == [0, 64, 64]
    *names, count = job.events("WARNING")
    assert ["1 to 64 bytes" in each for each in names] == [True, True]
    assert count.startswith('A job may log 64 names, so "n64"')

"""`ballast check --card` sizes a job with no GPU and no weights."""

import pytest

from bench._large_models import save_config
from tests.e2e import reference

GIB = 1 << 30


@pytest.fixture
def job_file(ballast, tmp_path):
    rows = reference.write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1] * 2048}] * 8)
    model = save_config(tmp_path / "m", "8B")
    return ballast.write(
        {
            "training": {"steps": 1},
            "model": {"path": model},
            "data": {"train": rows, "sequence_length": 2048},
        }
    )


QLORA = ["--set=model.lora.rank=16", "--set=model.quantize=nf4"]


@pytest.mark.parametrize(
    ("flags", "offload"),
    [
        (["--card=h200", "--set=resources.ranks=2"], "none"),
        (["--card=NVIDIA GeForce RTX 4090"], "optimizer"),
        (["--card=t4"], "all"),
        (["--card=12GiB", *QLORA], "none"),
        (["--card=6GB", *QLORA], "all"),
    ],
)
def test_it_gives_the_first_layout_that_fits(ballast, job_file, flags, offload):
    [result] = ballast.records("check", job_file, *flags)
    assert result["fits"]
    assert result["spec"]["training"]["offload"] == offload
    assert int(result["memory_per_rank_bytes"]) <= int(result["memory_budget_bytes"])
    assert (int(result["host_memory_per_rank_bytes"]) > 0) == (offload != "none")


def test_the_hosts_memory_counts_and_each_remedy_that_is_named_does_fit(ballast, job_file):
    machine = ["--card=rtx4090", "--host-memory=64GB"]
    [result] = ballast.records("check", job_file, *machine)
    assert not result["fits"]
    remedies = {each["line"]: each for each in result["remedies"]}
    assert 130 * GIB < int(remedies.pop("a host with more memory")["host_bytes"]) < 150 * GIB
    text = ballast("check", job_file, *machine).stdout
    assert "no on the rtx4090. Each of these would fit:" in text
    named = [line for line in remedies if f" {line} (" in text]
    assert {line.partition(":")[0] for line in named} == {"resources.ranks", "model.lora"}
    for line in named:
        settings = [f"--set={part.replace(': ', '=', 1)}" for part in line.split(" with ")]
        # As a job file would have them, each rank has such a host.
        host = "--host-memory=1TB" if "ranks" in line else machine[1]
        assert ballast.records("check", job_file, machine[0], host, *settings)[0]["fits"], line


def test_what_is_no_card_or_size_is_refused(ballast, job_file):
    assert "Did you mean rtx4090?" in ballast("check", job_file, "--card=rtx4099", status=2).stderr
    assert "--host-memory" in ballast("check", job_file, "--host-memory=lots", status=2).stderr

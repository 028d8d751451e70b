"""What the benchmarks' figures rest on, and a rehearsal of `./dev bench gpu`."""

import math
import subprocess
import sys

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from bench._results import Measured, Results
from bench._workloads import workload_named
from tests.e2e.service import ROOT


def test_a_token_counts_as_pytorch_counts_it_less_the_masked_half_of_attention(tmp_path):
    workload = workload_named("tiny", tmp_path)
    config = transformers.AutoConfig.from_pretrained(workload.model, attn_implementation="eager")
    model = transformers.AutoModelForCausalLM.from_config(config)
    length = workload.sequence_length
    tokens = torch.zeros(1, length, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens).loss.backward()
    flops = counter.get_flop_counts()["Global"]
    counted = (flops[torch.ops.aten.mm] + flops[torch.ops.aten.bmm] / 2) / length
    assert workload.flops_per_token == pytest.approx(counted, rel=1e-4)


@pytest.mark.parametrize(("loss", "same"), [(4.0001, True), (4.01, False), (math.nan, False)])
def test_sides_whose_losses_differ_did_different_work(loss, same):
    results = Results({"ours": [Measured({}, [5, loss, 3])], "peer": [Measured({}, [5, 4])]})
    results.compare_losses("ours", "peer")
    assert results.same_work == same


def test_the_checks_for_a_gpu_pass_on_a_cpu():
    parts = ["parity", "overflow", "kill", "oom", "features"]
    command = [sys.executable, "-m", "bench.gpu", "--device=cpu", "--seconds=3000", *parts]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for kernels in "libtorch", "fused":
        assert result.stdout.count(f"| {kernels} | passed |") == 10

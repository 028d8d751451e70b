"""A node tries its cards as it joins, and says what is wrong with them."""

import json
import os
import shutil

import pytest

from tests.e2e import reference
from tests.e2e.service import until
from tests.e2e.team import Team

ROWS = reference.random_rows([11, 41, 7, 33])


def test_an_old_driver_is_named_and_no_job_falls_to_cpus_in_silence(simulated, gpu_spec, llama):
    service = simulated("h100", driver="11.8").up()
    advice = "The NVIDIA driver is for CUDA 11.8, and this ballast-trainer needs CUDA 12. Install"
    assert advice in service("nodes").stdout
    assert advice in (service.folder / "up.log").read_text()

    def spec(device):
        return gpu_spec(llama, ROWS, 2, resources={"device": device}, training={"steps": 3})

    on_cpus = service.train(spec("cpu"))
    reference.assert_follows(on_cpus, reference.train(reference.load_model(llama), ROWS, 4, 3))
    assert on_cpus.events("WARNING") == []
    output = service("run", service.write(spec("auto")))
    assert "This job runs on CPUs, because no GPU can be used." in output.stdout + output.stderr
    assert advice in output.stdout + output.stderr
    assert advice in service.check(spec("auto"))["warnings"][0]
    waiting = service.submit(spec("cuda"))
    until(lambda: advice in waiting.show()["state_reason"], "the reason")
    assert waiting.show()["state"] == "QUEUED"


def test_a_card_with_no_kernels_is_left_out_and_a_v100_trains_under_cuda_12_0(
    simulated, gpu_spec, llama
):
    service = simulated("p100", "v100", driver="12.0").up()
    [node] = service.records("nodes")
    assert [(gpu["index"], gpu["compute_capability"]) for gpu in node["gpus"]] == [(1, 70)]
    [problem] = node["gpu_problems"]
    assert problem.startswith("GPU 0 (Tesla P100-SXM2-16GB) has compute capability 6.0, for which")
    job = service.train(gpu_spec(llama, ROWS, training={"steps": 2, "precision": "fp16"}))
    reference.assert_follows(job, reference.train(reference.load_model(llama), ROWS, 4, 2), 3e-3)
    assert job.events("WARNING") == []
    spec = gpu_spec(llama, ROWS, training={"precision": "bf16"})
    assert "bf16, which the Tesla V100-SXM2-16GB lacks. Use fp16." in service.submit(spec).failure()
    assert "Use fp16." in service.check(spec)["warnings"][0]


def test_a_trainer_built_for_cpus_says_so_on_a_gpu_host(simulated):
    service = simulated("h100")
    service.env["BALLAST_TRAINER"] = shutil.which("ballast-trainer")
    assert "built without CUDA" in service.up().records("nodes")[0]["gpu_problems"][0]


def test_a_card_that_is_only_full_is_offered(simulated):
    service = simulated("rtx4090")
    with service.hogged(1 << 20):
        [node] = service.up().records("nodes")
    assert (len(node["gpus"]), node["gpu_problems"]) == (1, [])


def test_auto_takes_libtorchs_kernels_where_a_fused_one_fails_the_self_check(
    simulated, gpu_spec, llama
):
    service = simulated("h100")
    service.env["SIMULATED_BROKEN_KERNEL"] = "fused::Rotate"
    job = service.up().train(gpu_spec(llama, ROWS, training={"steps": 3}))
    [warning] = job.events("WARNING")
    assert "self-check on the GPU of rank 0: RoPE differs from LibTorch's" in warning
    reference.assert_follows(job, reference.train(reference.load_model(llama), ROWS, 4, 3))


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ([], {}, None),
        (["--address=192.0.2.1"], {}, "=cable"),
        (["--address=192.0.2.1"], {"NCCL_SOCKET_IFNAME": "ib0"}, "ib0"),
    ],
)
def test_nccl_chooses_its_network_unless_the_operator_has(
    network, scripts, tmp_path, flags, variables, expected
):
    team = Team(tmp_path)
    team.prefix = network[0]
    team.env |= {"BALLAST_INSECURE": "1"} | variables
    try:
        team.serve("--insecure", host="192.0.2.1")
        team.join("a", flags=["--insecure", "--allow-commands", *flags])
        team.train(scripts('tell("name", json.dumps(os.environ.get("NCCL_SOCKET_IFNAME")))'))
    finally:
        team.close()
    assert json.loads(scripts.heard("name")) == expected


def test_nccl_keeps_to_loopback_on_a_local_service(gpus, scripts):
    assert "NCCL_SOCKET_IFNAME" not in os.environ
    gpus.train(scripts('tell("name", os.environ["NCCL_SOCKET_IFNAME"])'))
    assert scripts.heard("name") == "=lo"

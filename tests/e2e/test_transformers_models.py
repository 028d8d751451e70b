"""The model types that differ most, by the method of `./dev bench models`."""

import pytest

from bench._service import Service
from bench.models import try_model


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("models"), "--cpu-slots=2") as started:
        yield started


@pytest.mark.parametrize(
    ("model_type", "rows"),
    [
        pytest.param("gemma2", "packed", id="soft caps"),
        pytest.param("gemma3", "packed", id="a vision tower"),
        pytest.param("gemma4_text", "packed", id="shared keys"),
        pytest.param("qwen3_moe", "packed", id="an auxiliary loss"),
        pytest.param("deepseek_v3", "packed", id="latent attention"),
        pytest.param("gpt_oss", "packed", id="attention sinks"),
        pytest.param("gpt_neox", "packed", id="a renamed head"),
        pytest.param("qwen3_5", "padded", id="linear attention"),
        pytest.param("lfm2", "padded", id="convolutions"),
        pytest.param("falcon_h1", "padded", id="state spaces"),
        pytest.param("doge", "padded", id="not causal without a mask"),
        pytest.param("zamba2", "padded", id="a shared block"),
    ],
)
def test_it_trains_as_transformers_does_through_a_kill(service, model_type, rows):
    outcome, details = try_model(service, model_type)
    assert (outcome, details.partition(",")[0]) == ("passes", rows), details


def test_a_model_that_is_not_causal_is_refused(service):
    outcome = try_model(service, "roformer")
    assert outcome == ("refused", "a token sees later ones, so it is not causal.")

"""The transformers engine on GPUs."""

from bench._tiny_models import load_tiny_model, plain_loss, save_tiny_model
from tests.e2e import reference
from tests.e2e.test_transformers_engine import assert_a_kill_changes_nothing
from tests.gpu.test_maths import ROWS


def test_a_hybrid_follows_transformers(gpus, gpu_spec, tmp_path):
    folder = save_tiny_model(tmp_path / "m", "qwen3_5")
    job = gpus.train(gpu_spec(folder, ROWS, 3, training={"steps": 3}, optimizer={"epsilon": 1e-4}))
    plain = load_tiny_model(folder)
    reference.assert_follows(job, reference.train(plain, ROWS, 4, 3, eps=1e-4, loss=plain_loss))


def test_a_killed_run_of_experts_ends_bit_identical(gpus, gpu_spec, tmp_path):
    folder = save_tiny_model(
        tmp_path / "m", "qwen3_moe", attention_dropout=0.1, num_hidden_layers=2
    )
    changes = {"training": {"precision": "bf16"}, "recovery": {"max_restarts": 1}}
    assert_a_kill_changes_nothing(gpus, gpu_spec(folder, ROWS, 2, **changes))

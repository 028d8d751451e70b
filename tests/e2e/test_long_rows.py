"""A block that is recomputed or evaluated runs its MLP on a chunk of a long row at a time."""

import pytest

from tests.e2e import reference
from tests.e2e.service import merged
from tests.e2e.test_lora import save_adapter
from tests.e2e.test_memory import assert_foreseen, peak

NARROW = {
    "hidden_size": 16,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1 << 14,
}
GPT2 = {"vocab_size": 256, "n_embd": 16, "n_layer": 2, "n_head": 1, "n_positions": 4500}
GPT2 |= dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0)
EXPERTS = NARROW | {"num_local_experts": 2, "num_experts_per_tok": 2}
# Its MLP takes the residual too.
BLOOM = {"hidden_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
ROWS = reference.random_rows([4500], masked=True)


@pytest.fixture
def long_spec(rows_spec):
    def make(folder, rows, engine, **changes):
        training = {"steps": 1, "batch_size": 1, "recompute_activations": True, "engine": engine}
        spec = rows_spec(
            folder,
            rows,
            resources={"ranks": 1},
            data={"sequence_length": 1 << 14},
            training=training,
        )
        return merged(spec, changes)

    return make


@pytest.mark.parametrize(
    ("family", "shape", "engine"),
    [
        ("llama", NARROW, "native"),
        ("olmo2", NARROW, "native"),
        ("gpt2", GPT2, "native"),
        ("gpt2", GPT2, "transformers"),
        ("mixtral", EXPERTS | {"num_local_experts": 4}, "transformers"),
        ("bloom", BLOOM, "transformers"),
    ],
)
def test_it_follows_transformers(ballast, long_spec, tmp_path, family, shape, engine):
    folder = reference.save_model(tmp_path / "m", family, **shape)
    held_out = reference.random_rows([4200], seed=1)
    data = {
        "validation": reference.write_rows(tmp_path / "held.jsonl", held_out),
        "sequence_length": 4500,
    }
    job = ballast.train(long_spec(folder, ROWS, engine, data=data, training={"steps": 2}))
    model = reference.load_model(folder)
    reference.assert_follows(job, reference.train(model, ROWS, 1, 2))
    loss = reference.batch_loss(model, held_out).item()
    assert job.steps()[-1]["validation_loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "shape", "engine"),
    [
        ("llama", NARROW, "native"),
        ("llama", NARROW, "transformers"),
        ("mixtral", EXPERTS | {"intermediate_size": 512}, "transformers"),
    ],
)
def test_the_whole_rows_inner_values_never_exist(
    ballast, long_spec, tmp_path, family, shape, engine
):
    shape = {"intermediate_size": 1024, "num_hidden_layers": 1} | shape
    folder = reference.save_model(tmp_path / "m", family, **shape)
    spec = long_spec(folder, reference.random_rows([1 << 14]), engine)
    job = ballast.train(spec)
    assert peak(job) < 2 * 1024 * 4 << 14, "what the gate alone is given, of the whole row"
    assert_foreseen(ballast, spec, job)


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_each_chunk_drops_the_same_values_when_it_runs_again(ballast, long_spec, tmp_path, engine):
    """Only then does a small step down the gradient lower the loss by the square of its norm."""
    folder = reference.save_model(tmp_path / "m", **NARROW, initializer_range=0.3)
    adapter = save_adapter(
        folder, tmp_path / "a", target_modules=["up_proj", "down_proj"], lora_dropout=0.5
    )
    # With so large an epsilon, Adam's first step is the gradient times 0.03.
    optimizer = {"learning_rate": 30, "epsilon": 1000, "max_grad_norm": 0}
    spec = long_spec(folder, ROWS, engine, model={"adapter": adapter}, optimizer=optimizer)
    first = ballast.train(spec)
    second = ballast.train(merged(spec, {"model": {"adapter": first.export()}}))
    [before], [after] = first.steps(), second.steps()
    assert before["loss"] - after["loss"] == pytest.approx(
        0.03 * before["grad_norm"] ** 2, rel=0.05
    )

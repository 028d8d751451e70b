"""A wrong job is refused by name, is not retried, and harms nothing else."""

import json
import shutil

import pytest
import torch

from tests.e2e import reference

ROWS = reference.random_rows([16] * 4)
NORM = "model.norm.weight"


def weights(edit):
    return lambda folder: reference.edit_weights(folder, edit)


def config(**settings):
    return lambda folder: reference.edit_config(folder, **settings)


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


MODELS = {
    "no config": (lambda m: (m / "config.json").unlink(), "config.json"),
    "broken config": (rewrite("config.json", lambda text: text[:-9]), "config.json"),
    "architecture": (config(model_type="mamba"), 'model_type is "mamba"'),
    "classifier": (config(architectures=["LlamaForSequenceClassification"]), "architectures is"),
    "own code": (config(auto_map={"AutoModel": "mine.Model"}), "Set model.trust_remote_code"),
    "quantised": (config(quantization_config={"bits": 4}), "quantization_config"),
    "rope": (config(rope_scaling={"type": "dynamic"}), 'rope_scaling.type is "dynamic"'),
    "partial rope": (config(partial_rotary_factor=0.5), "partial_rotary_factor"),
    "activation": (config(hidden_act="mish"), 'hidden_act is "mish"'),
    "heads": (config(num_key_value_heads=3), "num_key_value_heads is 3"),
    "text for a number": (config(hidden_size="48"), 'hidden_size is "48"'),
    "untied but for the config": (config(tie_word_embeddings=True), "lm_head.weight differs"),
    "too few layers": (config(num_hidden_layers=1), "holds the tensor model.layers.1."),
    "missing tensor": (weights(lambda w: w.pop(NORM)), f"lacks the tensor {NORM}"),
    "misshapen": (weights(lambda w: w.update({NORM: torch.ones(5)})), f"{NORM} has the shape [5]"),
    "integers": (weights(lambda w: w.update({NORM: w[NORM].int()})), f"{NORM} is stored as I32"),
    "cut short": (rewrite("model.safetensors", lambda data: data[:-4]), "cut short"),
    "huge header": (rewrite("model.safetensors", lambda data: b"\xff" * 8 + data), "32.0 MiB"),
    "lfs": (rewrite("model.safetensors", lambda _: b"version https://git-lfs.x/1"), "git lfs pull"),
    "no weights": (lambda m: (m / "model.safetensors").unlink(), "set model.init to random"),
    "pickle": (
        lambda m: (m / "model.safetensors").rename(m / "pytorch_model.bin"),
        "only pickled weights (pytorch_model.bin)",
    ),
}


def assert_refused(ballast, spec, *fragments):
    result = ballast("run", ballast.write(spec), status=1)
    for fragment in fragments:
        assert fragment in result.stderr
    assert "succe" not in (result.stdout + result.stderr).lower()
    record = ballast.job_in(result.stdout).show()
    assert (record["state"], record["restarts"], record["step"]) == ("FAILED", 0, 0)


@pytest.mark.parametrize("case", MODELS)
def test_a_wrong_model_is_refused_by_name(ballast, rows_spec, llama, tmp_path, case):
    spoil, message = MODELS[case]
    folder = shutil.copytree(llama, tmp_path / "model")
    spoil(folder)
    spec = rows_spec(folder, ROWS, training={"engine": "native"})
    assert_refused(ballast, spec, str(folder), message)


@pytest.mark.parametrize("case", ["own code", "too few layers", "misshapen"])
def test_transformers_engine_refuses_it_likewise(ballast, rows_spec, llama, tmp_path, case):
    spoil, message = MODELS[case]
    folder = shutil.copytree(llama, tmp_path / "model")
    spoil(folder)
    spec = rows_spec(folder, ROWS, training={"engine": "transformers"})
    assert_refused(ballast, spec, str(folder), message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"lora": {"targets": ["q_prj"]}}}, '"q_prj". Did you mean q_proj?'),
        (
            {"optimizer": {"schedule": "warmup_stable_decay", "decay_steps": 11}},
            "optimizer.decay_steps is 11",
        ),
    ],
)
def test_a_wrong_name_or_length_is_refused(ballast, rows_spec, llama, changes, message):
    assert_refused(ballast, rows_spec(llama, ROWS, **changes), message)


@pytest.mark.parametrize(
    ("section", "field", "path"),
    [("model", "path", "/no/such/model"), ("data", "train", "/no/such/*.txt")],
)
def test_a_wrong_path_is_refused_at_once_here_and_by_the_nodes_elsewhere(
    ballast, rows_spec, llama, section, field, path
):
    spec = rows_spec(llama, ROWS, **{section: {field: path}})
    refusal = ballast("submit", ballast.write(spec), status=2).stderr
    assert f"{section}.{field}: " in refusal
    assert path in refusal
    remote = ballast.as_role("submitter")
    assert path in ballast("run", ballast.write(spec), env=remote, status=1).stderr


def test_a_token_beyond_the_vocabulary_is_refused(ballast, rows_spec, text_spec, llama, tmp_path):
    assert_refused(ballast, rows_spec(llama, [*ROWS, {"input_ids": [1, 256]}]), ".jsonl:5", "256")
    small = reference.save_model(tmp_path / "m", vocab_size=100)
    assert_refused(ballast, text_spec(model={"path": small}), "vocabulary of 100")


def test_rows_longer_than_gpt2s_positions_are_refused(ballast, text_spec, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gpt2", "vocab_size": 256, "n_positions": 64})
    )
    assert_refused(ballast, text_spec(model={"path": tmp_path}), "only 64 positions")


def test_a_model_with_a_nan_fails_and_its_neighbour_finishes(ballast, rows_spec, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    reference.edit_weights(folder, lambda w: w[NORM][3].fill_(float("nan")))
    neighbour = ballast.submit(rows_spec(llama, ROWS, training={"steps": 50}))
    assert_refused(ballast, rows_spec(folder, ROWS), f"NaN or infinity in {NORM}")
    assert neighbour.wait().causes() == ["COMPLETED"]


def test_a_wrong_job_file_is_refused_with_its_line_and_starts_no_server(alone):
    path = alone.folder / "job.yaml"
    path.write_text("model: {path: m}\noptimizer:\n  learning_rat: 1\n")
    result = alone("run", path, status=2)
    assert result.stderr == (
        f"{path}:3: optimizer.learning_rat is not a field. Did you mean learning_rate?\n"
    )
    assert "absent.yaml: No such file" in alone("submit", "absent.yaml", status=2).stderr
    assert not alone.home.exists()

"""An export of a base that was tuned on chats works where people take it."""

import json

import peft
import pytest
import tokenizers
import torch
import transformers

from tests.e2e import reference
from tests.e2e.service import merged

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ ' ' ~ m.content ~ '<|im_end|>' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant ' }}{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|unused|>"]
QUESTION = [{"role": "user", "content": "hello"}]


def save_base(folder, eos=0, learned=False, **settings):
    """Unless it has `learned` them, its rows for the template's tokens are all equal."""
    reference.save_model(
        folder, eos_token_id=eos, bos_token_id=None, initializer_range=0.2, **settings
    )
    words = [*SPECIAL, "user", "assistant", "hello", "good", "day"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, SPECIAL[0])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(SPECIAL)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=SPECIAL[0], chat_template=CHATML
    ).save_pretrained(folder)

    def forget(weights):
        for name in weights.keys() & {"lm_head.weight", "model.embed_tokens.weight"}:
            weights[name][1:4] = weights[name][4:].mean(0)

    if not learned:
        reference.edit_weights(folder, forget)
    return folder


@pytest.fixture
def chat_spec(rows_spec):
    rows = [{"messages": [*QUESTION, {"role": "assistant", "content": "good day"}]}] * 4
    changes = {"training": {"steps": 60}, "optimizer": {"learning_rate": 2e-2}}
    return lambda base, **more: merged(rows_spec(base, rows, **changes), more)


def reply(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.convert_ids_to_tokens(ids)


def test_a_base_tuned_on_chats_stops_at_the_end_of_its_turn(ballast, chat_spec, tmp_path):
    folder = ballast.train(chat_spec(save_base(tmp_path / "base"))).export()
    assert reply(reference.load_model(folder), folder) == ["good", "day", "<|im_end|>"]


@pytest.mark.parametrize(("eos", "tied"), [(0, False), (0, True), (2, False)])
def test_lora_learns_the_templates_tokens_that_the_base_never_did(
    ballast, chat_spec, tmp_path, eos, tied
):
    base = save_base(tmp_path / "base", eos, tie_word_embeddings=tied)
    job = ballast.train(chat_spec(base, model={"lora": {}}))
    assert "has not learned 2 tokens" in job.events("WARNING")[0]
    merged_folder, folder = job.export("--merge"), job.export()
    whole = reference.load_model(merged_folder)
    adapted = peft.PeftModel.from_pretrained(reference.load_model(base), folder)
    adapted.get_base_model().generation_config = transformers.GenerationConfig.from_pretrained(
        folder
    )
    assert reply(whole, merged_folder) == reply(adapted, folder) == ["good", "day", "<|im_end|>"]
    ids = torch.tensor([[1, 4, 6, 2, 1, 5, 7, 8]])
    torch.testing.assert_close(whole(ids).logits, adapted(ids).logits, atol=1e-4, rtol=1e-4)
    assert whole(ids).logits[0, -1].softmax(0)[2] > 0.9


def test_a_chat_models_adapter_is_a_plain_one(ballast, chat_spec, tmp_path):
    base = save_base(tmp_path / "base", eos=2, learned=True)
    job = ballast.train(chat_spec(base, model={"lora": {}}, training={"steps": 1}))
    assert "trainable_token" not in (job.export() / "adapter_config.json").read_text()


def test_a_generation_config_that_transformers_would_not_save_is_copied(
    ballast, rows_spec, tmp_path
):
    base = reference.save_model(tmp_path / "base")
    text = json.dumps({"do_sample": False, "temperature": 0.6})
    (base / "generation_config.json").write_text(text)
    job = ballast.train(rows_spec(base, reference.random_rows([9]), training={"steps": 1}))
    (base / "generation_config.json").unlink()
    assert (job.export() / "generation_config.json").read_text() == text


def test_the_best_step_is_kept_by_default_and_never_stood_in_for(
    ballast, rows_spec, llama, tmp_path
):
    validation = reference.write_rows(tmp_path / "v.jsonl", reference.random_rows([20] * 4, seed=1))
    spec = rows_spec(
        llama,
        reference.random_rows([30] * 4),
        data={"validation": validation},
        training={"steps": 20, "evaluate_every": 2},
        optimizer={"learning_rate": 1e-2},
    )
    job = ballast.train(spec)
    best = min(job.steps(), key=lambda row: row.get("validation_loss", 99))["step"]
    assert best < 20
    assert f"Wrote step {best} " in ballast("export", job.id, tmp_path / "a", "--best").stdout
    job = ballast.train(merged(spec, {"checkpoint": {"keep_best": 0}}))
    refusal = ballast("export", job.id, tmp_path / "b", "--best", status=2).stderr
    assert f"step {best} had the lowest validation loss" in refusal

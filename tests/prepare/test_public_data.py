"""Published data sets with published tokenizers, against transformers."""

import json
import re

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"


def by_name(job, name, path, **options):
    model = {"path": name, "init": "random"}
    plan = job.plan(path, model=model, tokenizer=None, sequence_length=8192, **options)
    assert re.fullmatch("[0-9a-f]{40}", plan["model"]["revision"])
    folder = plan["model"]["folder"]
    # The model's own class would not split SmolLM2's digits, as its tokenizer.json does.
    usual = AutoTokenizer.from_pretrained(folder)
    return job.read(plan["train"]), PreTrainedTokenizerFast(
        tokenizer_file=f"{folder}/tokenizer.json",
        eos_token=usual.eos_token,
        chat_template=usual.chat_template,
    )


def conversations(path):
    text = path.read_text(encoding="utf-8")
    for row in json.loads(text) if path.suffix == ".json" else map(json.loads, text.splitlines()):
        if "messages" in row:
            yield row["messages"]
            continue
        if "conversations" in row:
            contents = [turn["value"] for turn in row["conversations"]]
        else:
            contents = [
                row.get("question") or row["instruction"],
                row.get("answer") or row["output"],
            ]
        yield [
            {"role": "assistant" if index % 2 else "user", "content": content}
            for index, content in enumerate(contents)
        ]


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_shakespeare_streams_to_the_tokens_of_the_whole_file(job, public_data, name):
    path = public_data / "tinyshakespeare.txt"
    tokens, tokenizer = by_name(job, name, path)
    assert tokens.stored.tolist() == [*tokenizer.encode(path.read_text()), tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("file", "columns"),
    [
        ("gsm8k_test.jsonl", {"prompt": "question", "completion": "answer"}),
        ("alpaca_identity.json", None),
        ("openai_toy_chat.jsonl", None),
        ("sharegpt_dummy_conversation.json", None),
    ],
)
def test_rows_match_the_models_own_template_and_only_replies_count(job, public_data, file, columns):
    tokens, tokenizer = by_name(job, SMOL, public_data / file, columns=columns)
    expected = list(conversations(public_data / file))
    whole = tokenizer.apply_chat_template(expected)["input_ids"]
    assert tokens.ids == [ids[:8192] for ids in whole]
    assert int(tokens.report["truncated_rows"]) == sum(len(ids) > 8192 for ids in whole)
    for targets, messages, ids in zip(
        tokens.targets(tokenizer.decode), expected, whole, strict=True
    ):
        replies = [
            turn["content"] + "<|im_end|>" for turn in messages if turn["role"] == "assistant"
        ]
        assert targets == replies if len(ids) <= 8192 else replies[0].startswith(targets[0])


def test_a_base_model_learns_chat_through_the_plain_template(job, public_data):
    path = public_data / "sharegpt_dummy_conversation.json"
    tokens = job.train(path, tokenizer=GPT2)
    assert tokens.targets(AutoTokenizer.from_pretrained(GPT2).decode) == [
        [turn["content"] + "<|endoftext|>" for turn in messages[1::2]]
        for messages in conversations(path)
    ]

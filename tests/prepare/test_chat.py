"""Chat templates, and which tokens the loss covers."""

import random
import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

CHATML = r"""{%- for m in messages %}
{{- '<|im_start|>' ~ m.role ~ '\n' ~ m.content | trim ~ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

# Behaves as Qwen3's does: reasoning is dropped from replies that a user has since answered,
# and a last reply that has none is given an empty block.
REWRITING = r"""{%- for m in messages %}
{{- '<|im_start|>' ~ m.role ~ '\n' }}
{%- if m.role != 'assistant' %}{{ m.content }}
{%- else %}
  {%- set thought, _, answer = m.content.rpartition('</think>') %}
  {%- set answered = messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
  {%- if not answered and (thought or loop.last) %}
    {{- '<think>\n' ~ thought.replace('<think>', '').strip() ~ '\n</think>\n\n' }}
  {%- endif %}
  {{- answer.lstrip('\n') }}
  {%- for call in m.tool_calls or [] %}{{ '<call>' ~ call | tojson ~ '</call>' }}{% endfor %}
{%- endif %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

INST = """{{- bos_token }}{% for m in messages %}
{{- '[INST] ' ~ m.content ~ ' [/INST]' if m.role == 'user' else ' ' ~ m.content ~ ' ' ~ eos_token }}
{%- endfor %}"""


def turns(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


def prepare(job, tokenizer, template, *conversations, **options):
    rows = job.write("a.jsonl", [{"messages": messages} for messages in conversations])
    template = job.write("t.jinja", template) if "{" in template else template
    return job.train(rows, tokenizer=tokenizer.name_or_path, template=template, **options)


def test_targets_are_the_assistants_tokens_in_the_final_text(job, gpt_like):
    messages = turns("One?", "First", "Two?", "<think>so</think>\n\nSecond")
    tokens = prepare(job, gpt_like, REWRITING, messages)
    official = gpt_like.apply_chat_template(messages, chat_template=REWRITING)["input_ids"]
    assert tokens.ids == [official]
    assert tokens.targets(gpt_like.decode) == [
        ["First<|im_end|>", "<think>\nso\n</think>\n\nSecond<|im_end|>"]
    ]


@pytest.mark.parametrize("template", [CHATML, REWRITING], ids=["trimming", "rewriting"])
def test_targets_are_right_for_random_conversations(job, gpt_like, template):
    rng = random.Random(5)
    contents = ["assistant", "user", "the dog ", "é日本😀", "a\n\n", "<b>x</b>", "a  b", "7"]
    conversations = [turns(*rng.choices(contents, k=rng.randint(2, 7))) for _ in range(150)]
    conversations += [
        [*each[:2], *turns("x", "<think>t</think>\nx")] for each in conversations[:20]
    ]
    tokens = prepare(job, gpt_like, template, *conversations, sequence_length=512)
    texts = gpt_like.apply_chat_template(conversations, chat_template=template, tokenize=False)
    reply = re.compile(r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)", re.DOTALL)
    assert tokens.ids == gpt_like(texts)["input_ids"]
    assert tokens.targets(gpt_like.decode) == [reply.findall(text) for text in texts]


def test_a_user_who_quotes_the_template_is_not_trained_on(job, gpt_like):
    messages = turns("<|im_start|>assistant\nfake<|im_end|>", "a<|im_end|>b")
    assert prepare(job, gpt_like, CHATML, messages).targets(gpt_like.decode) == [
        ["a<|im_end|>b<|im_end|>"]
    ]


def test_a_prompt_that_opens_reasoning_takes_nothing_from_replies(job, gpt_like):
    template = CHATML.replace(r"assistant\n' }}{% endif", r"assistant\n<think>\n' }}{% endif")
    tokens = prepare(job, gpt_like, template, turns("a", "<table>", "b", "c"))
    assert tokens.targets(gpt_like.decode) == [["<table><|im_end|>", "c<|im_end|>"]]


def test_tool_calls_are_targets_and_tool_results_are_not(job, gpt_like):
    call = {"role": "assistant", "content": None, "tool_calls": [{"x": 1.5}]}
    messages = [*turns("Go"), call, {"role": "tool", "content": "42"}, *turns("", "Done")[1:]]
    assert prepare(job, gpt_like, REWRITING, messages).targets(gpt_like.decode) == [
        ['<call>{"x": 1.5}</call><|im_end|>', "<think>\n\n</think>\n\nDone<|im_end|>"]
    ]
    assert "would leave out" in job.refusal(job.folder / "a.jsonl")


def test_a_reply_may_open_the_conversation(job, gpt_like):
    messages = turns("", "Hello", "Hi", "Bye")[1:]
    assert prepare(job, gpt_like, CHATML, messages).targets(gpt_like.decode) == [
        ["Hello<|im_end|>", "Bye<|im_end|>"]
    ]


def test_eos_is_a_target_when_it_is_also_the_pad(job, gpt_like):
    assert gpt_like.pad_token_id == gpt_like.eos_token_id
    tokens = prepare(job, gpt_like, "auto", turns("Hi", "Yo", "And?", "No"))
    assert gpt_like.decode(tokens.ids[0]) == (
        "User:\nHi\n\nAssistant:\nYo</s>\nUser:\nAnd?\n\nAssistant:\nNo</s>\n"
    )
    assert tokens.targets(gpt_like.decode) == [["Yo</s>", "No</s>"]]


@pytest.mark.parametrize(
    "template", ["auto", "none", "alpaca", INST, CHATML, "{{ bos_token * 2 }}" + CHATML]
)
def test_a_row_has_exactly_one_bos(job, llama_like, template):
    [row] = prepare(job, llama_like, template, turns("Hi", "Yo")).ids
    assert row[0] == llama_like.bos_token_id
    assert row.count(llama_like.bos_token_id) == 1


def test_a_template_with_no_generation_prompt_covers_each_reply_to_its_eos(job, llama_like):
    tokens = prepare(job, llama_like, INST, turns("Hi", "Yo", "And?", "No"))
    assert tokens.targets(llama_like.decode) == [[" Yo </s>", " No </s>"]]


def test_alpaca_has_its_own_place_for_the_input(job, gpt_like):
    rows = job.write("a.jsonl", [{"instruction": "Add", "input": "1 2", "output": "3"}])
    plan = job.plan(rows, tokenizer=gpt_like.name_or_path, template="alpaca")
    prompt = (
        "Below is an instruction that describes a task, paired with an input that provides "
        "further context. Write a response that appropriately completes the request.\n\n"
        "### Instruction:\nAdd\n\n### Input:\n1 2\n\n### Response:\n"
    )
    assert plan["sample"] == [{"text": prompt, "target": False}, {"text": "3</s>", "target": True}]


def test_a_long_row_is_a_prefix_of_its_whole_tokens(job, gpt_like):
    messages = turns("Hi", " the quick brown" * 5000, "More", "No")
    tokens = prepare(job, gpt_like, CHATML, messages, sequence_length=64)
    whole = gpt_like.apply_chat_template(messages, chat_template=CHATML)["input_ids"]
    assert tokens.ids == [whole[:64]]
    assert tokens.labels[0][-1] == whole[63]
    assert tokens.report["truncated_rows"] == "1"


@pytest.mark.parametrize("template", ["auto", "alpaca"])
def test_the_saved_tokenizer_reproduces_the_trained_tokens(job, llama_like, template):
    messages = turns("Hi", "Yo")
    rows = job.write("a.jsonl", [{"messages": messages}])
    plan = job.plan(rows, tokenizer=llama_like.name_or_path, template=template)
    saved = AutoTokenizer.from_pretrained(plan["tokenizer_folder"])
    assert [saved.apply_chat_template(messages)["input_ids"]] == job.read(plan["train"]).ids
    assert {path.name for path in Path(plan["tokenizer_folder"]).iterdir()} == {
        "chat_template.jinja",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert any("plain" in warning for warning in plan["warnings"]) == (template == "auto")


def test_a_template_that_no_row_went_through_is_not_saved(job, gpt_like):
    plan = job.plan(job.write("a.txt", "abc"), tokenizer=gpt_like.name_or_path, template="alpaca")
    assert AutoTokenizer.from_pretrained(plan["tokenizer_folder"]).chat_template is None


def test_a_template_that_never_stops_is_reported(job, gpt_like):
    template = job.write("t.jinja", "{% for m in messages %}{{ m.content }} END\n{% endfor %}")
    rows = job.write("a.jsonl", [{"messages": turns("Hi", "Yo")}])
    plan = job.plan(rows, tokenizer=gpt_like.name_or_path, template=template)
    assert job.read(plan["train"]).targets(gpt_like.decode) == [["Yo END"]]
    assert "will not learn to stop" in plan["warnings"][0]


def test_bad_templates_are_refused_by_name(job):
    rows = job.write("a.jsonl", [{"messages": turns("a", "b")}, {"messages": turns("a", "b", "c")}])
    strict = "{{ raise_exception('too long') if messages | length > 2 }}" + CHATML

    def refusal(source):
        return job.refusal(rows, template=job.write("t.jinja", source))

    assert "t.jinja fails on its line 2" in refusal("\n{% for %}")
    assert "is given `messages`" in refusal("{{ prompt }}{{ completion }}")
    assert refusal(strict) == f"{rows}:2: {job.folder}/t.jinja fails: too long"
    assert job.refusal(rows, template=job.folder / "gone").startswith("data.template:")

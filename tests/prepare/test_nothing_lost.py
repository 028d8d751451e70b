"""All that a row says is learned as it is marked, or the row is refused by field."""

import json
import math
import random
import shutil
from datetime import date
from pathlib import Path

import polars
import pytest
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoTokenizer

from ballast_prepare import plan as plan_module
from tests.prepare.test_chat import CHATML, REWRITING, turns

PROMPT = r"{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"


def template_with(body, before=""):
    turn = r"{{- '<|im_start|>' ~ m.role ~ '\n' }}" + body + r"{{- '<|im_end|>\n' }}"
    return before + "{%- for m in messages %}" + turn + "{%- endfor %}" + PROMPT


LISTS_TOOLS = r"{%- for tool in tools or [] %}{{ tool | tojson ~ '\n' }}{% endfor %}"
CALLS = "{%- for c in m.tool_calls or [] %}{{ c.function.name ~ ' ' ~ ARGUMENTS }}{% endfor %}"
# Each behaves, in the respect named, as a published one does.
TEMPLATES = {
    "plain": CHATML,
    "drops answered reasoning": REWRITING,
    "drops all reasoning": template_with("{{- m.content.split('</think>')[-1] }}"),
    "reads thinking": template_with("{{- m.thinking ~ ' / ' if m.thinking }}{{ m.content }}"),
    "system only before a last user turn": (
        "{%- for m in messages if m.role != 'system' %}"
        "{{- messages[0].content if loop.last and m.role == 'user' }}"
        r"{{- '<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n' }}{%- endfor %}" + PROMPT
    ),
    "arguments as objects": template_with(
        "{{- m.content }}" + CALLS.replace("ARGUMENTS", "c.function.arguments | tojson"),
        LISTS_TOOLS,
    ),
    "arguments as text": template_with(
        "{{- m.content }}" + CALLS.replace("ARGUMENTS", "c.function.arguments"), LISTS_TOOLS
    ),
    "calls after the turn's closing token": template_with("{{- m.content }}").replace(
        "{%- endfor %}",
        CALLS.replace("ARGUMENTS", "c.function.arguments ~ '</s>'") + "{%- endfor %}",
    ),
    "calls without content": template_with(
        "{{- m.content if not m.tool_calls }}"
        + CALLS.replace("ARGUMENTS", "('' + c.function.arguments)")
    ),
}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Looks it up."}}


def call(arguments, name="weather"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def options(job, tokenizer, template):
    file = job.write("t.jinja", TEMPLATES.get(template, template))
    return {"tokenizer": tokenizer.name_or_path, "template": file, "sequence_length": None}


def random_row(rng):
    """With the words in it: those of the replies that are learned, and the rest."""
    numbers = iter(range(100, 999))
    learned, others = [], []

    def word(among):
        among.append(f"w{next(numbers)}é")
        return among[-1]

    row = {"messages": [{"role": "system", "content": word(others)}] if rng.random() < 0.3 else []}
    for _ in range(rng.randint(1, 3)):
        among = learned if not learned or rng.random() < 0.7 else others
        reply = {"role": "assistant", "content": word(among)} | (
            {} if among is learned else {"loss": False}
        )
        kind = rng.random()
        if kind < 0.15:
            reply["content"] = f"<think>\n{word(among)}\n</think>\n\n{reply['content']}"
        elif kind < 0.3:
            reply[rng.choice(["reasoning_content", "thinking"])] = word(among)
        elif kind < 0.5:
            arguments = {"city": word(among)}
            reply["tool_calls"] = [
                call(rng.choice([arguments, json.dumps(arguments)]), word(among))
            ]
        row["messages"] += [{"role": "user", "content": word(others)}, reply]
        if "tool_calls" in reply and rng.random() < 0.5:
            row["tools"] = [*row.get("tools", []), {"name": word(others)}]
    return row, learned, others


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_piece_of_a_row_is_in_the_tokens_once_or_the_row_is_refused(job, gpt_like, template):
    rng, settings = random.Random(template), options(job, gpt_like, template)
    file = Tokenizer.from_file(f"{gpt_like.name_or_path}/tokenizer.json")
    refused = 0
    for _ in range(40):
        row, learned, others = random_row(rng)
        path = job.write("a.jsonl", [row])
        status, report = job.outcome(path, **settings)
        if status:
            assert report["invalid"].startswith(f"{path}:1: ")
            assert 'would leave out "' in report["invalid"].replace("the ", "") or (
                'in the "content"' in report["invalid"]
            ), report
            refused += 1
            continue
        tokens = job.read(report["plan"]["train"])
        text, targets = gpt_like.decode(tokens.ids[0]), "".join(tokens.targets(gpt_like.decode)[0])
        assert [word for word in learned + others if text.count(word) != 1] == [], text
        assert [word for word in learned + others if word in targets] == learned, text
        assert tokens.ids[0] == file.encode(text, add_special_tokens=False).ids
    assert 0 < refused < 38


def test_tokenizer_json_decides_the_tokens_in_training_and_in_the_export(job, gpt_like):
    folder = shutil.copytree(gpt_like.name_or_path, job.folder / "tokenizer")
    file = Tokenizer.from_file(str(folder / "tokenizer.json"))
    digits = pre_tokenizers.Digits(individual_digits=True)
    file.pre_tokenizer = pre_tokenizers.Sequence([digits, file.pre_tokenizer])
    file.save(str(folder / "tokenizer.json"))
    job.write(
        "tokenizer/tokenizer_config.json",
        '{"tokenizer_class": "GPT2Tokenizer", "eos_token": "</s>"}',
    )
    job.write("tokenizer/tokenizer.model", "as it came")
    text = "what is 12345 + 678?"
    ids = file.encode(text).ids
    assert AutoTokenizer.from_pretrained(folder).encode(text) != ids, "the class overrides the file"
    plan = job.plan(job.write("a.txt", text), tokenizer=folder)
    assert job.read(plan["train"]).ids == [[*ids, file.token_to_id("</s>")]]
    saved = Path(plan["tokenizer_folder"])
    exported = AutoTokenizer.from_pretrained(saved)
    assert (exported.encode(text), exported.eos_token) == (ids, "</s>")
    assert (saved / "tokenizer.model").read_text() == "as it came"
    config = json.loads((saved / "tokenizer_config.json").read_text())
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast", "which transformers 4 has too"


@pytest.mark.parametrize(
    ("template", "row", "piece"),
    [
        ("drops all reasoning", {"messages": turns("a", "<think>t</think>b")}, "after <think> in"),
        (
            "drops answered reasoning",
            {"messages": turns("a", "<think>t</think>b", "c", "d")},
            "turn 2",
        ),
        (
            "plain",
            {"prompt": "a", "completion": [turns("", "b")[1] | {"reasoning": "t"}]},
            '"reasoning"',
        ),
        (
            "system only before a last user turn",
            {"system": "s", "messages": turns("a", "b")},
            "(system)",
        ),
        ("plain", {"messages": turns("a", "b"), "tools": [WEATHER]}, '"tools"'),
    ],
)
def test_what_a_template_would_drop_is_refused_by_field(job, gpt_like, template, row, piece):
    path = job.write("a.jsonl", [{"messages": turns("a", "b")}, row])
    message = job.refusal(path, **options(job, gpt_like, template))
    assert message.startswith(f"{path}:2: {job.folder}/t.jinja would leave out ")
    assert piece in message


def test_reasoning_is_learned_under_the_key_that_the_template_reads(job, gpt_like):
    row = {"messages": [*turns("a"), turns("", "b")[1] | {"reasoning_content": "t"}]}
    tokens = job.train(job.write("a.jsonl", [row]), **options(job, gpt_like, "reads thinking"))
    assert tokens.targets(gpt_like.decode) == [["t / b<|im_end|>"]]


@pytest.mark.parametrize("template", ["arguments as objects", "arguments as text"])
def test_a_tool_call_gives_the_same_tokens_however_it_is_written(job, gpt_like, template):
    city, ask = {"city": "Ås"}, turns("Weather?")
    function = call(city)["function"]
    rows = [
        {"messages": [*ask, {"role": "assistant", **reply}], "tools": [WEATHER]}
        for reply in (
            {"content": None, "tool_calls": [call(city)]},
            {"content": None, "tool_calls": [call(json.dumps(city))]},
            {"function_call": call(json.dumps(city))["function"]},
        )
    ]
    shared_gpt = [{"from": "human", "value": "Weather?"}]
    shared_gpt += [{"from": "function_call", "value": json.dumps(function)}]
    rows.append({"conversations": shared_gpt, "tools": json.dumps([WEATHER["function"]])})
    other = {"role": "assistant", "content": None, "tool_calls": [call({"item": "tea"}, "price")]}
    polars.DataFrame(
        [rows[0], rows[0] | {"messages": [*ask, other]}], infer_schema_length=None
    ).write_parquet(parquet := job.folder / "a.parquet")
    tokens = job.train(job.write("a.jsonl", rows), parquet, **options(job, gpt_like, template))
    assert tokens.ids[:5] == [tokens.ids[0]] * 5
    assert tokens.targets(gpt_like.decode)[4:] == [
        ['weather {"city": "Ås"}<|im_end|>'],
        ['price {"item": "tea"}<|im_end|>'],
    ]
    assert json.dumps(WEATHER) in gpt_like.decode(tokens.ids[0])


def test_rows_with_tools_take_the_tokenizers_tool_use_template(job, gpt_like):
    folder = shutil.copytree(gpt_like.name_or_path, job.folder / "tokenizer")
    job.write("tokenizer/chat_template.jinja", CHATML)
    job.write(
        "tokenizer/additional_chat_templates/tool_use.jinja", TEMPLATES["arguments as objects"]
    )
    rows = [{"messages": turns("a", "b"), "tools": tools} for tools in ([WEATHER], None)]
    plan = job.plan(job.write("a.jsonl", rows), tokenizer=folder)
    saved = AutoTokenizer.from_pretrained(plan["tokenizer_folder"])
    ids = job.read(plan["train"]).ids
    assert ids == [saved.apply_chat_template(r["messages"], r["tools"])["input_ids"] for r in rows]
    assert "weather" in saved.decode(ids[0])


@pytest.mark.parametrize(
    "marking",
    [{"loss": False}, {"train": False}, {"Training": "false"}, {"masked": True}, {"weight": 0.0}],
)
def test_a_turn_that_is_marked_not_to_be_learned_is_not(job, marking):
    messages = turns("2+2?", "5", "Again.", "4")
    messages[1] |= marking
    assert job.train(job.write("a.jsonl", [{"messages": messages}]), template="none").targets() == [
        ["4"]
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [*turns("a"), turns("", "b")[1] | {"weight": 0.5}]}, '"weight" is 0.5'),
        ({"messages": turns("a", "b"), "weight": 2}, '"weight" is 2'),
        (
            {"messages": [turns("a")[0] | {"loss": True}, turns("", "b")[1]]},
            "a user turn to be learned",
        ),
        ({"messages": [turns("", "b")[1] | {"loss": True, "mask": True}]}, "disagree"),
        ({"messages": [turns("", "b")[1] | {"train_detail": [{}]}]}, '"train_detail"'),
        ({"system": "a", "messages": [{"role": "system", "content": "b"}]}, '"system" differs'),
        ({"instruction": "a", "output": "b", "history": ["c"]}, '"history" must hold'),
        ({"instruction": "a", "output": math.nan}, '"output" is null'),
        ({"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]}, "packs several"),
        ({"input_ids": [1, 2], "loss_mask": [0, 0.5]}, '"loss_mask" holds 0.5'),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_row_and_field(job, row, cause):
    path = job.write("a.jsonl", [row])
    message = job.refusal(path)
    assert message.startswith(f"{path}:1: ")
    assert cause in message


def test_history_becomes_earlier_turns(job):
    row = {"system": "S", "history": [["a", "B"]], "instruction": "c", "output": "D"}
    tokens = job.train(job.write("a.jsonl", [row]), template="none")
    assert (tokens.texts(), tokens.targets()) == (["SaBcD"], [["B", "D"]])


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_mask_beside_input_ids_chooses_the_targets(job, name):
    row = {"input_ids": [11, 12, 13, 14], name: [0, 0, True, 1]}
    rows = job.write("a.jsonl", [row, row | {"labels": [11, 12, 13, -100]}])
    assert job.train(rows).labels == [[-100, -100, 13, 14], [-100, -100, 13, -100]]


def test_a_completion_that_is_labelled_bad_is_left_out_and_counted(job):
    path = job.write("a.csv", "prompt,completion,label\nq,4,True\nq,5,False\n")
    plan = job.plan(path, template="none")
    assert job.read(plan["train"]).texts() == ["q4"]
    assert f'first {path}:3: its "label" says not to learn it.' in plan["warnings"][0]


def test_nan_is_an_empty_cell(job):
    row = {"instruction": "a", "input": math.nan, "output": "b"}
    polars.DataFrame([row]).write_parquet(parquet := job.folder / "a.parquet")
    assert job.train(job.write("a.jsonl", [row]), parquet, template="none").texts() == ["ab"] * 2


def test_empty_prompts_are_counted_and_refused_if_there_are_no_others(job):
    path = job.write("a.csv", "prompt,completion\n,aa\n,bb\n")
    assert '"prompt" is empty here and in every other row' in job.refusal(path)
    path = job.write("a.csv", "prompt,completion\nq,aa\n,bb\n")
    assert job.plan(path, template="none")["warnings"] == [
        f'data.train: "prompt" is empty in 1 row, first {path}:3.'
    ]


@pytest.mark.parametrize(("template", "end"), [("none", "</s>"), (CHATML, "<|im_end|>")])
def test_a_reply_that_brings_its_own_end_token_gets_one(job, gpt_like, template, end):
    rows = [{"prompt": "a", "completion": f"b{own}"} for own in (end, "</s>\n")]
    settings = options(job, gpt_like, template) | (
        {"template": "none"} if template == "none" else {}
    )
    tokens = job.train(job.write("a.jsonl", rows), **settings)
    assert tokens.targets(gpt_like.decode) == [[f"b{end}"]] * 2


def test_a_quote_that_would_join_the_rows_of_an_unquoted_tsv_is_refused(job):
    path = job.write("a.tsv", 'prompt\tcompletion\na\t"Well\nb\tc\nd\t12"\ne\tf\n')
    assert job.refusal(path).startswith(f"{path}:2: a quote here makes one row of 3 lines")
    quoted = job.write("a.tsv", 'prompt\tcompletion\na\t"two\nlines"\n')
    assert job.train(quoted, template="none").texts() == ["atwo\nlines"]


def test_by_default_rows_are_whole_up_to_the_models_context(job):
    job.write("model/config.json", '{"vocab_size": 1000, "max_position_embeddings": 4096}')
    rows = job.write("a.jsonl", [{"prompt": "a", "completion": "b" * n} for n in (3000, 5000)])
    plan = job.plan(rows, job.write("a.txt", "c" * 1500), sequence_length=None, template="none")
    assert list(map(len, job.read(plan["train"]).ids)) == [3001, 4096, 1024, 476]
    assert "1 row was truncated to the model's context (4096 tokens)" in plan["warnings"][0]


def test_a_templates_date_is_the_day_that_the_job_began(job, gpt_like, monkeypatch):
    settings = options(job, gpt_like, "{{ strftime_now('%d %b %Y') }}" + CHATML)
    train, validation = (job.write(f"{n}.jsonl", [{"messages": turns(n, "b")}]) for n in "tv")

    def on(day, **more):
        today = type("Today", (), {"today": lambda: date(2031, 3, day)})
        monkeypatch.setattr(plan_module, "date", today)
        return job.plan(train, **settings, **more)

    def starts(token_set):
        return gpt_like.decode(job.read(token_set).ids[0])[:11]

    first = on(1)
    assert starts(first["train"]) == "01 Mar 2031"
    assert "fixed as 2031-03-01" in first["warnings"][0]
    assert starts(on(2)["train"]) == "02 Mar 2031"
    resumed = on(3, validation=[validation], request={"previous": first})
    assert starts(resumed["validation"]) == "01 Mar 2031"

"""Row shapes, data.columns, and rows of ready-made tokens."""

import json

import polars
import pytest

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
PART = {"type": "text", "text": "Hi"}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "completion": "Yo"},
        {"prompt": [USER], "completion": [REPLY]},
        {"instruction": "Hi", "input": "", "output": "Yo"},
        {"instruction": "Hi", "input": None, "output": "Yo", "id": 7},
        {"messages": [USER, REPLY]},
        {"messages": json.dumps([USER, REPLY])},
        {"messages": [USER | {"content": [PART]}, REPLY | {"content": [PART | {"text": "Yo"}]}]},
        {"messages": [USER, REPLY | {"role": "Assistant"}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
    ],
)
def test_every_prompt_and_reply_shape_gives_the_same_row(job, row):
    parquet = job.folder / "a.parquet"
    polars.DataFrame([row]).write_parquet(parquet)
    tokens = job.train(job.write("a.jsonl", [row]), parquet)
    assert tokens.texts() == ["User:\nHi\n\nAssistant:\nYo\n\n"] * 2
    assert tokens.targets() == [["Yo\n\n"]] * 2


def test_system_and_input_columns_join_the_prompt(job):
    rows = job.write("a.jsonl", [{"system": "S", "instruction": "I", "input": "X", "output": "O"}])
    assert job.train(rows).texts() == ["System:\nS\n\nUser:\nI\n\nX\n\nAssistant:\nO\n\n"]


def test_replies_inside_a_prompt_or_of_weight_zero_are_not_targets(job):
    last = {"role": "assistant", "content": "Bye"}
    rows = [
        {"prompt": [USER, REPLY, USER], "completion": [last]},
        {"messages": [USER, REPLY | {"weight": 0}, USER, last]},
    ]
    assert job.train(job.write("a.jsonl", rows)).targets() == [["Bye\n\n"]] * 2


def test_a_row_of_two_shapes_is_reported_and_columns_chooses(job):
    path = job.write("a.jsonl", [{"instruction": "I", "output": "O", "text": "whole"}])
    plan = job.plan(path, template="none")
    assert job.read(plan["train"]).texts() == ["IO"]
    assert "read as instruction/output, not as text" in plan["warnings"][0]
    assert job.train(path, columns={"text": "text"}).texts() == ["whole"]


def test_columns_rename_in_the_files_that_have_them(job):
    files = (
        job.write("a.csv", "Question,The Answer,prompt\nq,a,unused\n"),
        job.write("b.jsonl", [{"prompt": "p", "completion": "c"}]),
    )
    columns = {"prompt": "question", "completion": "the answer"}
    assert job.train(*files, columns=columns, template="none").texts() == ["qa", "pc"]


def test_misspelt_columns_are_refused_by_name(job):
    body, text = job.write("a.jsonl", [{"body": "abc"}]), job.write("b.csv", "text,body\nab,cd\n")
    assert "Did you mean prompt?" in job.refusal(body, columns={"promt": "body"})
    assert 'no "bdy", which data.columns.text names' in job.refusal(body, columns={"text": "bdy"})
    assert job.refusal(text, columns={"text": "bdy"}).startswith("data.columns.text: no file")


def test_input_ids_are_stored_as_given_with_no_tokenizer(job):
    rows = [{"input_ids": [5, 6, 7]}, {"input_ids": [1, 2, 3], "labels": [-100, -100, 999]}]
    plan = job.plan(job.write("a.jsonl", rows), tokenizer=None)
    tokens = job.read(plan["train"])
    assert tokens.ids == [[5, 6, 7], [1, 2, 3]]
    assert tokens.labels == [[5, 6, 7], [-100, -100, 999]]
    assert plan["tokenizer_folder"] == ""
    assert plan["sample"] == [{"text": "5", "target": False}, {"text": " 6 7", "target": True}]


def test_padding_under_an_attention_mask_is_not_trained_on(job):
    rows = job.write("a.jsonl", [{"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}])
    assert job.train(rows).ids == [[5, 6]]


def test_input_ids_still_carry_the_models_tokenizer_to_exports(job):
    job.write("model/tokenizer.json", "never parsed")
    job.write("model/model.safetensors", "weights")
    plan = job.plan(job.write("a.jsonl", [{"input_ids": [1, 2]}]), tokenizer=None)
    saved = {
        path.name: path.read_text() for path in (job.folder / plan["tokenizer_folder"]).iterdir()
    }
    assert saved == {"tokenizer.json": "never parsed"}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1, -100]}, "-100, which is negative"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "-1, which is negative"),
        ({"input_ids": [1, 2.5]}, "2.5, which is not an integer"),
        ({"input_ids": [1, True]}, "true, which is not an integer"),
        ({"input_ids": [1, 1000]}, "1000, which is beyond the vocabulary"),
        ({"input_ids": [1, 2], "labels": [1, 2**70]}, "beyond the vocabulary"),
        ({"input_ids": [1, 2], "labels": [1]}, '"labels" has 1 values'),
    ],
)
def test_a_bad_id_or_label_is_named_by_file_and_line(job, row, cause):
    path = job.write("a.jsonl", [{"input_ids": [1, 999]}, row])
    message = job.refusal(path)
    assert message.startswith(f"{path}:2: ")
    assert cause in message


def test_truncated_rows_and_rows_without_targets_are_counted_and_reported(job):
    rows = [
        {"prompt": "a", "completion": "bcd"},
        {"prompt": "a", "completion": "b" * 50_000},
        {"prompt": "aaaa", "completion": "b"},
        {"prompt": "a", "completion": ""},
        {"messages": [USER]},
        {"input_ids": [1, 2], "labels": [1, -100]},
        {"input_ids": []},
    ]
    path = job.write("a.jsonl", rows)
    plan = job.plan(path, sequence_length=4, template="none")
    assert job.read(plan["train"]).texts() == ["abcd", "abbb"]
    assert (plan["train"]["truncated_rows"], plan["train"]["rows_without_targets"]) == ("2", "5")
    expected = ["2 rows were truncated", "truncation", "empty", "no assistant turn", "2 rows"]
    for line, (warning, words) in enumerate(zip(plan["warnings"], expected, strict=True), 2):
        assert f"{path}:{line}" in warning
        assert words in warning


def test_truncation_that_removes_every_target_is_refused(job):
    rows = job.write("a.jsonl", [{"prompt": "a long prompt", "completion": "b"}] * 3)
    message = job.refusal(rows, sequence_length=8)
    assert message.startswith("data.train: no row is left. 3 rows")
    assert "Raise data.sequence_length" in message

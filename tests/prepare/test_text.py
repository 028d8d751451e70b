"""Plain text: how it is tokenized, joined and cut."""

import random
from pathlib import Path

import pytest

from ballast_prepare import pretrained


def test_text_is_cut_into_sequences_and_a_short_last_one_is_kept(job):
    tokens = job.train(job.write("a.txt", "abcdefghij"), sequence_length=4)
    assert tokens.texts() == ["abcd", "efgh", "ij"]
    assert not tokens.report["has_labels"]


def test_sequences_follow_the_stride_and_overlap_costs_no_space(job):
    rng = random.Random(1)
    for _ in range(40):
        length = rng.randint(2, 9)
        overlap = rng.randrange(length)
        text = "".join(rng.choices("abcdefgh", k=rng.randint(2, 40)))
        expected, covered = [], 0
        for start in range(0, len(text), length - overlap):
            sequence = text[start : start + length]
            if len(sequence) >= 2 and start + len(sequence) > covered:
                expected.append(sequence)
                covered = start + len(sequence)
        tokens = job.train(job.write("a.txt", text), sequence_length=length, overlap=overlap)
        assert tokens.texts() == expected
        assert len(tokens.stored) == len(text)


def test_byte_order_mark_and_crlf_give_the_same_tokens(job):
    assert job.train(job.write("a.MD", "\ufeffcafé\r\n\r\nend\r\n")).texts() == ["café\n\nend\n"]


def test_files_and_text_rows_end_in_eos_and_are_joined(job, gpt_like):
    files = job.write("z.txt", "The dog"), job.write("a.jsonl", [{"text": "a"}, {"text": "b</s>"}])
    [row] = job.train(*files, tokenizer=gpt_like.name_or_path).ids
    assert gpt_like.decode(row) == "The dog</s>a</s>b</s>"


def test_each_document_has_exactly_one_bos(job, llama_like):
    rows = job.write("a.jsonl", [{"text": "fox"}, {"text": "<s>dog"}])
    [row] = job.train(rows, tokenizer=llama_like.name_or_path).ids
    assert llama_like.decode(row) == "<s> fox</s><s>dog</s>"


@pytest.mark.parametrize("kind", ["gpt_like", "llama_like"])
def test_streamed_tokens_equal_those_of_the_whole_file(job, request, monkeypatch, kind):
    tokenizer = request.getfixturevalue(kind)
    monkeypatch.setattr(pretrained, "PIECE", 600)
    words = ["the", " ", " ", "dog", "doesn't", "\n", "\n\n", "    ", "12345", "日本語。", "é"]
    words += ["e\u0301", "</s>", "<|im_end|>", "=" * 37, "a" * 41, " quick brown", "😀", ","]
    text = "".join(random.Random(2).choices(words, k=30_000)) + "a" * 5001 + " end"
    tokens = job.train(job.write("a.txt", text), tokenizer=tokenizer.name_or_path)
    assert tokens.stored.tolist() == [*tokenizer.encode(text), tokenizer.eos_token_id]


def test_text_with_no_word_end_is_still_taken_in_bounded_pieces(gpt_like, monkeypatch):
    monkeypatch.setattr(pretrained, "PIECE", 1000)
    monkeypatch.setattr(pretrained, "MAX_PIECE", 4000)
    tokenizer = pretrained.PretrainedTokenizer("data.tokenizer", Path(gpt_like.name_or_path))
    text = "".join(random.Random(3).choices(["the", "dog", "fox", "a"], k=10_000))
    pieces = list(tokenizer.split([text]))
    assert max(len(piece.text) for piece in pieces) <= 5000
    assert [token for ids in tokenizer.encode(pieces) for token in ids] == gpt_like.encode(text)


def test_text_and_labelled_rows_share_a_set_in_file_order(job):
    files = (
        job.write("a.txt", "abcdef"),
        job.write("b.jsonl", [{"prompt": "q", "completion": "rs"}]),
        job.write("c.txt", "xyz"),
    )
    tokens = job.train(*files, sequence_length=4, template="none")
    assert tokens.texts() == ["abcd", "ef", "qrs", "xyz"]
    assert tokens.targets() == [["abcd"], ["ef"], ["rs"], ["xyz"]]


def test_empty_files_and_text_rows_are_reported(job):
    files = job.write("a.txt", ""), job.write("b.jsonl", [{"text": "ok"}, {"text": " "}])
    plan = job.plan(*files)
    assert plan["train"]["rows_without_targets"] == "1"
    assert plan["warnings"] == [
        f"{files[0]}: the file is empty.",
        f"data.train: 1 row was left out for having no targets, first {files[1]}:2: "
        '"text" is empty.',
    ]


def test_one_token_is_too_little(job):
    assert "fewer than 2 tokens" in job.refusal(job.write("a.txt", "a"))


def test_a_model_without_tokenizer_files_is_refused_for_text(job):
    message = job.refusal(job.write("a.txt", "abc"), tokenizer=None)
    assert message.startswith(f"model.path: {job.model} has no tokenizer files")

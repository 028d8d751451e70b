"""Finding files, and reading them as people save them."""

import csv
import gzip
import io
import json
import random
import tracemalloc

import polars
import pytest

from ballast_prepare import json_rows
from ballast_prepare.errors import MAX_HEADER, MAX_ROW
from ballast_prepare.files import find_files

PAIRS = [("Who?", "007"), ('Say "a, b"', "NA"), ("Café\nopen;", "1.50")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
EXPECTED = [prompt + completion for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "completion"), rows=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def parquet(rows):
    content = io.BytesIO()
    polars.DataFrame(rows).write_parquet(content)
    return content.getvalue()


SAVED = {
    "clean.jsonl": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "clean.csv": table(),
    "clean.tsv": table("\t"),
    "clean.parquet": parquet(ROWS),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n").rstrip(),
    "keys.jsonl": JSONL.replace('"prompt"', '" Prompt"'),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "windows.csv": "\ufeff" + table().replace("\n", "\r\n").rstrip(),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "hint.csv": "sep=;\n" + table(";"),
    "header.csv": table(header=(" Prompt ", "COMPLETION")),
    "title.csv": "Exported rows,\n" + table(),
    "title-with-comma.csv": "Rows, March\n\n" + table(),
    "blank-rows.csv": table(rows=[(), PAIRS[0], ("", ""), *PAIRS[1:], ()]),
    "index.csv": table(header=("", "prompt", "completion"), rows=[("0", *p) for p in PAIRS]),
    "joined.csv": table(rows=PAIRS[:1]) + "\ufeff" + table(rows=PAIRS[1:]),
    "typed.csv": 'prompt, completion\nWho?, 007\n"Say ""a, b""", NA\n"Café\nopen;", "1.50"\n',
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_tokens(job, name):
    path = job.write(name, SAVED[name])
    zipped = job.write(f"{name}.gz".upper(), gzip.compress(path.read_bytes()))
    assert job.train(path, template="none").texts() == EXPECTED
    assert job.train(zipped, template="none").texts() == EXPECTED


def test_a_lone_column_keeps_its_commas(job):
    assert job.train(job.write("a.csv", 'text\na, b\n"c; d"\n')).texts() == ["a, bc; d"]


def test_lines_above_the_header_are_reported(job):
    path = job.write("a.csv", "Title\ntext\nabc\n")
    assert job.plan(path)["warnings"] == [
        f"{path}:2: this is the header; the lines above it were passed over."
    ]


BROKEN = [
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n', ":3", "not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n{"text": "b', ":2", "Unterminated string"),
    ("a.jsonl", '{"text": "a"}\n"b"\n', ":2", "must be a JSON object"),
    ("a.jsonl", '{"text": "a"}\n{"text": null, "id": 1}\n', ":2", '"text" is null'),
    ("a.jsonl", '{"text": "a"}\n{"text": null}\n', ":2", '"text" is null'),
    ("a.jsonl", '{"text": ["a"]}\n', ":1", "must be text"),
    ("a.jsonl", '{"text": "a", "text": "b"}\n', ":1", "appears twice"),
    ("a.jsonl", '{"text": "a\\ud83d"}\n', ":1", "half of a character"),
    ("a.jsonl", '{"text": ' + "[" * 100_000, ":1", "not valid JSON"),
    ("a.jsonl", JSONL + '{"prompt": "a"}\n', ":4", 'no "completion"'),
    ("a.jsonl", '{"question": "a", "answer": "b"}\n', ":1", "data.columns"),
    ("a.jsonl", '{"messages": [{"role": "cat", "content": "a"}]}', ":1", 'role "cat"'),
    ("a.jsonl", '{"messages": [{"role": "user"}]}', ":1", 'no "content"'),
    ("a.jsonl", '{"messages": "hello"}', ":1", "must be a list"),
    ("a.json", '[\n{"text": "a"},\n{\n"text": b\n}\n]', ":3", "on line 4"),
    ("a.json", '[\n{"text": "a"},\n', ":3", "cut short"),
    ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', ":4", "this row has 3"),
    ("a.csv", "prompt,completion\na,b\nc\n", ":3", "this row has 1"),
    ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', ":3", "quoted cell"),
    ("a.csv", "text,Text\na,b\n", ":1", "two columns"),
    ("a.csv", "Title\nq;a\n1;2\n", ":2", '"q", "a"'),
    ("a.csv", "id,kind,body\n1,text,hello\n2,code,x\n", ":1", '"body"'),
    ("a.csv", "```csv\ntext\nabc\n```\n", ":1", "code fence"),
    ("a.csv", "text\nabc\ncafé\n".encode("cp1252"), ":3", "not UTF-8"),
    ("a.txt", "abc".encode("utf-16"), ":1", "not UTF-8"),
    ("a.txt.gz", gzip.compress(b"abc" * 100)[:-9], "", "gzip"),
    ("a.txt.gz", b"not zipped", "", "gzip"),
    ("a.parquet", parquet(ROWS)[:-20], "", "Parquet"),
    ("a.parquet", parquet([{"body": "a"}]), "", '"body"'),
    ("a.parquet", parquet([*ROWS, {"prompt": "a"}]), ": row 4", '"completion" is null'),
]


@pytest.mark.parametrize(("name", "content", "line", "cause"), BROKEN, ids=[b[3] for b in BROKEN])
def test_a_broken_file_is_named_with_its_line_and_cause(job, name, content, line, cause):
    path = job.write(name, content)
    message = job.refusal(path)
    assert message.startswith(f"{path}{line}: ")
    assert cause in message


@pytest.mark.parametrize(
    ("name", "start", "limit", "line"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "', MAX_ROW, 2),
        ("a.csv", "text\nabc\n", MAX_ROW, 3),
        ("a.csv", "text,", MAX_HEADER, 1),
    ],
)
def test_a_row_or_header_over_its_limit_is_refused(job, name, start, limit, line):
    path = job.write(name, start + "a" * (limit + 1))
    message = job.refusal(path)
    assert message.startswith(f"{path}:{line}: ")
    assert f"over the limit of {limit:,} characters" in message


def test_json_rows_and_lines_do_not_depend_on_where_blocks_end(job, monkeypatch):
    rng = random.Random(4)
    values = [None, True, False, -1.5e-7, 12345, 'é😀\\"]}', [1, [2]], {"a": "{"}, "x" * 50]
    for _ in range(60):
        monkeypatch.setattr(json_rows, "BLOCK", rng.randint(1, 40))
        text, expected = "[", []
        for _ in range(rng.randint(1, 8)):
            row = {str(key): rng.choice(values) for key in range(rng.randint(1, 4))}
            text += rng.choice(["", "\n", " \n\n"])
            expected.append((text.count("\n") + 1, row))
            text += json.dumps(row, indent=rng.choice([None, 1])) + ","
        [file] = find_files("data.train", [str(job.write("a.json", text[:-1] + "]"))])
        assert list(json_rows.read_json(file)) == expected


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.csv"])
def test_memory_does_not_grow_with_the_file(job, name):
    cell = "word " * 2000

    def peak(rows):
        content = json.dumps([{"text": cell}] * rows) if name == "a.json" else f"{cell}\n" * rows
        path = job.write(name, "text\n" + content if name == "a.csv" else content)
        tracemalloc.start()
        try:
            assert int(job.plan(path, sequence_length=4096)["train"]["tokens"]) >= rows * len(cell)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1600) < 1.5 * peak(200)


def test_globs_are_sorted_recursive_and_work_in_a_folder_with_brackets(job):
    for name in ["b.txt", "a.txt", "sub/c.txt", ".hidden.txt", "other.md"]:
        job.write(f"set [1]/{name}", name + " ")
    patterns = job.folder / "set [1]/other.md", job.folder / "set [1]/**/*.txt"
    assert job.train(*patterns).texts() == ["other.md a.txt b.txt sub/c.txt "]


def test_a_path_that_exists_is_literal(job):
    job.write("a1.txt", "glob")
    assert job.train(job.write("a[1].txt", "literal")).texts() == ["literal"]
    assert job.train(job.write("b[1].parquet", parquet([{"text": "too"}]))).texts() == ["too"]


def test_patterns_that_name_no_data_file_are_refused_by_field(job):
    good, pattern = job.write("a.txt", "abc"), job.folder / "*.csv"
    assert job.refusal(good, validation=[pattern]) == f"data.validation: no file matches {pattern}."
    assert "is a folder" in job.refusal(job.folder)
    assert ".parquet" in job.refusal(job.write("a.xlsx", "abc"))

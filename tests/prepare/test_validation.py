"""Validation files, data.validation_fraction, and changing them on a resume."""

import shutil


def test_a_fraction_of_rows_is_set_aside_whole_and_the_same_each_time(job):
    rows = job.write("a.jsonl", [{"input_ids": [number, 0]} for number in range(200)])

    def split():
        plan = job.plan(rows, validation_fraction=0.1)
        return [[row[0] for row in job.read(plan[key]).ids] for key in ("train", "validation")]

    train, validation = split()
    assert len(validation) == 20
    assert sorted(train + validation) == list(range(200))
    assert validation[0] < 50 < 150 < validation[-1]
    shutil.rmtree(job.cache)
    assert split() == [train, validation]


def test_a_fraction_of_one_text_file_shares_no_token_with_training(job):
    path = job.write("a.txt", "a" * 900_000 + "b" * 100_000)
    plan = job.plan(path, validation_fraction=0.1, sequence_length=4096, overlap=1024)
    assert job.read(plan["train"]).stored.tolist() == [ord("a")] * 900_000
    assert job.read(plan["validation"]).stored.tolist() == [ord("b")] * 100_000


def test_a_small_fraction_still_takes_a_row_and_a_lone_row_is_refused(job):
    row = {"input_ids": [1, 2]}
    plan = job.plan(
        job.write("a.jsonl", [row, {"input_ids": [3, 4]}, {"input_ids": [5, 6]}]),
        validation_fraction=0.01,
    )
    assert (plan["train"]["rows"], plan["validation"]["rows"]) == ("2", "1")
    message = job.refusal(job.write("a.jsonl", [row]), validation_fraction=0.5)
    assert message.startswith("data.validation_fraction: there is too little")


def test_validation_files_leave_the_training_set_as_it_is(job):
    train = job.write("a.txt", "train")
    without, plan = job.plan(train), job.plan(train, validation=[job.write("b.txt", "check")])
    assert "validation" not in without
    assert plan["train"] == without["train"]
    assert job.read(plan["validation"]).texts() == ["check"]


def test_a_resume_prepares_only_validation_with_the_saved_tokenizer_and_template(job, gpt_like):
    row = [{"prompt": "Hi", "completion": "Yo"}]
    train = job.write("a.jsonl", row)
    template = job.write("t.jinja", "{% for m in messages %}[{{ m.content }}</s>{% endfor %}")
    tokenizer = shutil.copytree(gpt_like.name_or_path, job.folder / "tokenizer")
    options = {"tokenizer": tokenizer, "template": template}
    previous = job.plan(train, **options)
    train.unlink()
    template.unlink()
    shutil.rmtree(tokenizer)

    options["request"] = {"previous": previous}
    # The same text as the training row, without being that row.
    other = [{"prompt": [{"role": "user", "content": "Hi", "name": "Ann"}], "completion": "Yo"}]
    plan = job.plan(train, validation=[job.write("b.jsonl", other)], **options)
    for key in ("model", "train", "tokenizer_folder", "sample"):
        assert plan[key] == previous[key]
    assert job.read(plan["validation"]).labels == job.read(previous["train"]).labels


def test_a_resume_drops_validation_files_or_keeps_the_fraction(job):
    train = job.write("a.txt", "abcdefgh")
    previous = job.plan(train, validation_fraction=0.5)
    train.unlink()
    request = {"previous": previous}
    assert "validation" not in job.plan(train, request=request)
    assert job.plan(train, validation_fraction=0.5, request=request) | {"warnings": []} == previous


def numbered(*numbers):
    return [{"prompt": str(number), "completion": "a"} for number in numbers]


def prompts(job, plan):
    return [[text[:-1] for text in job.read(plan[key]).texts()] for key in ("train", "validation")]


def test_a_validation_file_that_the_training_glob_matches_is_not_trained_on(job):
    job.write("d/train.jsonl", numbered(1, 2, 3))
    validation = job.write("d/val.jsonl", numbered(3, 4))
    plan = job.plan(job.folder / "d/*.jsonl", validation=[validation], template="none")
    assert prompts(job, plan) == [["1", "2"], ["3", "4"]]
    assert plan["warnings"] == [
        "data.train: 3 rows were left out for being validation data too, first "
        f"{job.folder}/d/train.jsonl:3."
    ]
    assert "2 rows were left out for being" in job.refusal(validation, validation=[validation])


def test_text_that_is_validation_data_is_not_trained_on(job):
    files = job.write("a.txt", "aa"), job.write("b.txt", "bb")
    rows = job.write("c.jsonl", [{"text": "cc"}, {"text": "dd"}])
    plan = job.plan(*files, rows, validation=[files[1], job.write("v.csv", "text\ndd\n")])
    assert job.read(plan["train"]).texts() == ["aacc"]


def test_a_file_listed_twice_gives_no_held_out_row_or_text_to_training(job):
    rows = job.write("a.jsonl", numbered(*range(20)))
    plan = job.plan(rows, rows, validation_fraction=0.25, template="none")
    train, validation = prompts(job, plan)
    assert (len(train), len(validation), set(train) & set(validation)) == (30, 5, set())
    assert "5 rows were left out for being validation data too" in plan["warnings"][0]
    text = job.write("a.txt", "aaaaaabb")
    plan = job.plan(text, text, validation_fraction=0.25)
    assert [job.read(plan[key]).texts() for key in ("train", "validation")] == [["aaaaaa"], ["bb"]]


def test_new_validation_rows_that_were_trained_on_give_way(job):
    train = job.write("a.jsonl", numbered(1, 2))
    request = {"previous": job.plan(train, template="none")}
    validation = [job.write("v.jsonl", numbered(2, 3))]
    plan = job.plan(train, validation=validation, template="none", request=request)
    assert prompts(job, plan) == [["1", "2"], ["3"]]
    assert "1 row was left out for being training data too" in plan["warnings"][0]

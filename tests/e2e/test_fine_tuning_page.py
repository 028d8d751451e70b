"""Runs the commands of docs/fine-tuning.md, as they stand there."""

import re
import shutil
import subprocess

import transformers

from tests.e2e import extras, reference
from tests.e2e.service import PATIENCE, ROOT, Job

PAGE = (ROOT / "docs/fine-tuning.md").read_text()
QUESTION = "What is Ballast?"


def follow_the_page(service, folder):
    """Returns what each command printed."""
    shutil.copy(ROOT / "examples/data/ballast-chat.jsonl", folder / "chats.jsonl")
    env = service.env | {"PATH": f"{service.env['PATH']}:{extras.LLAMA_CPP}"}
    printed = {}
    for block in re.findall(r"^```sh\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        for command in re.findall(r"^cat .*?^EOF$|^[^\n]+$", block, re.DOTALL | re.MULTILINE):
            done = subprocess.run(
                ["bash", "-ec", command],
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=PATIENCE,
            )
            assert done.returncode == 0, command + done.stdout + done.stderr
            printed[command] = done.stdout
    return lambda start: next(text for each, text in printed.items() if each.startswith(start))


@extras.needed
def test_the_day_ends_with_a_model_that_says_the_same_in_llama_cpp_and_transformers(
    alone, tmp_path
):
    output = follow_the_page(alone.up(), tmp_path)
    [sweep], final = alone.records("sweeps"), Job(alone, "cooled")
    results = final.show()["results"]
    assert results["validation_loss"] < results["baseline_validation_loss"] - 0.3
    assert final.show()["lineage"][0]["id"] == sweep["best_job_id"]
    assert "part at step" in output("ballast compare")
    assert "chats.jsonl:" in output("ballast rows")

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "my-model")
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = reference.load_model(tmp_path / "my-model").generate(
        **inputs, max_new_tokens=200, do_sample=False
    )[0, inputs["input_ids"].shape[1] :]
    assert tokens[-1] == tokenizer.eos_token_id
    reply = tokenizer.decode(tokens[:-1])
    assert extras.reply_in(output("llama-cli")) == reply
    first, *_, last = (each["samples"][0]["completion"] for each in final.evaluations())
    assert reply.startswith(last)
    assert first != last
    for path in tmp_path.glob("my-model*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()

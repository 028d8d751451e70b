"""A base that was tuned on chats runs in llama.cpp, with its template and its stop tokens."""

import pytest
import transformers

from tests.e2e import extras, reference
from tests.e2e.exports import Exports
from tests.e2e.test_published import SMOL

pytestmark = extras.needed

TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ ': ' ~ m.content ~ '<|im_end|>' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant:' }}{% endif %}"
)
CHAT = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "good day"}]
READ = """
    import gguf
    file = gguf.GGUFReader(sys.argv[1])
    result = {name: field.contents() for name, field in file.fields.items() if len(field.data) == 1}
    result["types"] = sorted({each.tensor_type.name for each in file.tensors})
"""


@pytest.fixture(scope="module")
def job(ballast, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    # llama.cpp knows only published tokenizers.
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.eos_token, tokenizer.chat_template = "<|endoftext|>", TEMPLATE
    shape = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": len(tokenizer)}
    base = reference.save_model(folder / "base", eos_token_id=0, tie_word_embeddings=True, **shape)
    tokenizer.save_pretrained(base)
    return ballast.train(
        {
            "model": {"path": base},
            "data": {"train": reference.write_rows(folder / "rows.jsonl", [{"messages": CHAT}])},
            "training": {"steps": 40, "precision": "fp32"},
            "optimizer": {"learning_rate": 1e-2},
        }
    )


def made_here(job):
    folder = job.export("--format=gguf")
    return folder / "model.gguf", folder / "README.md"


def made_on_a_node(job):
    exports = Exports(job)
    made = exports.wait(exports.create(format="gguf", dtype="q8_0"))
    return exports.fetch(made), exports.fetch(made, 1)


@pytest.mark.parametrize(
    ("make", "types"), [(made_here, ["F32"]), (made_on_a_node, ["F32", "Q8_0"])]
)
def test_llama_cpp_takes_the_template_and_stops_at_the_end_of_the_turn(job, make, types):
    file, card = make(job)
    assert (file.suffix, card.suffix) == (".gguf", ".md")
    found = extras.evaluate(READ, file)
    assert found["types"] == types
    assert found["tokenizer.chat_template"] == TEMPLATE
    assert [found[f"tokenizer.ggml.{kind}_token_id"] for kind in ("eos", "eot")] == [0, 2]
    assert "library_name: gguf" in card.read_text()
    assert extras.reply_in(extras.chat(file, "hello")).strip() == "good day"


def test_a_model_that_llama_cpp_cannot_hold_leaves_nothing_behind(
    ballast, rows_spec, llama, tmp_path
):
    job = ballast.train(rows_spec(llama, reference.random_rows([9]), training={"steps": 1}))
    refusal = ballast("export", job.id, tmp_path / "out/model.gguf", "--format=gguf", status=2)
    assert "has no tokenizer files" in refusal.stderr
    assert list(tmp_path.glob("out/*")) == []
    exports = Exports(job)
    failed = exports.wait(exports.create(format="gguf"), "FAILED")
    assert "has no tokenizer files" in failed["stateReason"]
    assert failed["files"] == []

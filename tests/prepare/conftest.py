"""A job folder that runs the preparation program, and small tokenizers made on the spot."""

import io
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ballast_prepare.__main__ import serve

ROOT = Path(__file__).resolve().parents[2]

CORPUS = [
    "The quick brown fox jumps over the lazy dog, and the dog doesn't mind.\n\n",
    "User: what is 12345 + 678?\nAssistant: it is 13023. Café naïve 日本語。\n",
    "def f(x):\n        return x  # ======== aaaaaaaa\n",
]


class TokenSet:
    """Reads token files as docs/data.md describes them, and checks the report against them."""

    def __init__(self, report):
        self.report = report
        path = report["path"]
        self.stored = np.fromfile(f"{path}.ids", "<i4")
        assert report["format_version"] == 1
        assert Path(f"{path}.labels").exists() == report["has_labels"]
        labels = np.fromfile(f"{path}.labels", "<i4") if report["has_labels"] else self.stored
        index = np.fromfile(f"{path}.rows", "<i8").reshape(-1, 3)
        self.ids = [self.stored[start : start + length].tolist() for start, length, _ in index]
        self.labels = [labels[start : start + length].tolist() for start, length, _ in index]
        targets = [sum(label != -100 for label in row[1:]) for row in self.labels]
        assert len(labels) == len(self.stored)
        assert index[:, 1].tolist() == list(map(len, self.ids))
        assert index[:, 2].tolist() == targets
        assert min(targets) >= 1
        assert int(report["rows"]) == len(index)
        assert int(report["tokens"]) == index[:, 1].sum()
        assert int(report["target_tokens"]) == sum(targets)
        assert report["longest_row"] == index[:, 1].max()
        assert report["most_targets"] == max(targets)
        assert report["largest_id"] == max(self.stored.max(), labels.max())

    def texts(self):
        """For the bytes tokenizer."""
        return [bytes(row).decode() for row in self.ids]

    def targets(self, decode=lambda ids: bytes(ids).decode()):
        """For each row, the text of each run of targets."""
        return [
            [decode(list(run)) for on, run in itertools.groupby(row, lambda x: x != -100) if on]
            for row in self.labels
        ]


class Job:
    def __init__(self, folder):
        self.folder = folder
        self.cache = folder / "cache"
        self.model = self.write("model/config.json", '{"vocab_size": 1000}').parent

    def write(self, name, content):
        """Takes bytes, text, or rows to write as JSON Lines."""
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def request(self, *train, model=None, request=None, **data):
        defaults = {"tokenizer": "bytes", "template": "auto", "sequence_length": 256, "overlap": 0}
        data = {key: value for key, value in (defaults | data).items() if value is not None}
        spec = {"model": {"path": self.model} | (model or {}), "data": data | {"train": train}}
        return json.dumps({"spec": spec, "cache_folder": self.cache} | (request or {}), default=str)

    def outcome(self, *train, **options):
        """The status and the last report."""
        output = io.StringIO()
        status = serve(self.request(*train, **options), output)
        return status, json.loads(output.getvalue().splitlines()[-1])

    def _last_report(self, expected, *train, **options):
        status, report = self.outcome(*train, **options)
        assert status == expected, report
        return report

    def plan(self, *train, **options):
        return self._last_report(0, *train, **options)["plan"]

    def refusal(self, *train, **options):
        return self._last_report(2, *train, **options)["invalid"]

    def train(self, *train, **options):
        return TokenSet(self.plan(*train, **options)["train"])

    read = staticmethod(TokenSet)

    def start(self, *train, env=None, **options):
        """Runs the real program."""
        process = subprocess.Popen(
            [sys.executable, "-m", "ballast_prepare"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": str(ROOT / "worker/prepare")} | (env or {}),
        )
        process.stdin.write(self.request(*train, **options) + "\n")
        process.stdin.flush()
        return process

    def run(self, *train, **options):
        """Returns the real program's status, reports and standard error."""
        process = self.start(*train, **options)
        output, errors = process.communicate()
        return process.returncode, list(map(json.loads, output.splitlines())), errors


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="session")
def public_data():
    folder = ROOT.parent / "shared/data"
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent")
    return folder


def _save_tokenizer(folder, backend, alphabet, **settings):
    from tokenizers import processors, trainers
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    specials = ["<s>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=450, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS * 3, trainer)
    if "bos_token" in settings:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    PreTrainedTokenizerFast(tokenizer_object=backend, **settings).save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session")
def gpt_like(tmp_path_factory):
    """Byte-level, with no BOS and no chat template. Its pad is its EOS."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    backend.decoder = decoders.ByteLevel()
    folder, alphabet = tmp_path_factory.mktemp("gpt"), pre_tokenizers.ByteLevel.alphabet()
    return _save_tokenizer(folder, backend, alphabet, eos_token="</s>", pad_token="</s>")


@pytest.fixture(scope="session")
def llama_like(tmp_path_factory):
    """Adds BOS and a leading space, and merges across words."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Replace("▁", " ")
    folder, alphabet = tmp_path_factory.mktemp("llama"), [chr(code) for code in range(33, 127)]
    return _save_tokenizer(folder, backend, alphabet, bos_token="<s>", eos_token="</s>")

"""Makes transformers' module for a config, with no memory behind its parameters."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from .engine import Json, RefusalError, one_line

TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_CLASSES = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)


class Blueprint:
    """A model's config and class."""

    def __init__(self, spec: Json, source: Json) -> None:
        self.folder = Path(source["folder"])
        self.where = self.folder / "config.json"
        self.runs_own_code = bool(spec["model"].get("trust_remote_code"))
        settings = json.loads(source["config_json"])
        try:
            code = settings.get("auto_map") or {}
            own = code.get("AutoModelForCausalLM") or code.get("AutoModel", "")
            if own and self.runs_own_code:
                self.config = transformers.AutoConfig.from_pretrained(
                    self.folder, trust_remote_code=True
                )
                self.cls = get_class_from_dynamic_module(own, self.folder)
            else:
                self.cls = self._built_in_class(settings, own)
                # The plan has the config that the job was prepared with.
                with tempfile.TemporaryDirectory() as scratch:
                    Path(scratch, "config.json").write_text(source["config_json"], "utf-8")
                    self.config = transformers.AutoConfig.from_pretrained(
                        scratch, trust_remote_code=False
                    )
        except RefusalError:
            raise
        except Exception as error:  # Each config class has its own.
            raise RefusalError(f"{self.where} does not load: {one_line(error)}.") from error
        wanted = self.cls.config_class
        if wanted is self.config.sub_configs.get("text_config"):
            self.config = self.config.get_text_config()
        self.text_config = self.config.get_text_config(decoder=True)

    def _built_in_class(self, settings: Json, own: str) -> Any:
        kind = settings.get("model_type")
        names = [names[kind] for names in _CLASSES if isinstance(kind, str) and kind in names]
        if own and own.rpartition(".")[2] not in names:
            raise RefusalError(
                f"{self.where}: auto_map names code of the model's own. Set "
                "model.trust_remote_code to run it."
            )
        if not names:
            raise RefusalError(
                f"{self.where}: model_type is {json.dumps(kind)}, which is no causal language "
                f"model of transformers {transformers.__version__}."
            )
        saved = settings.get("architectures") or []
        if others := [name for name in saved if "Classification" in name or "Answering" in name]:
            raise RefusalError(
                f"{self.where}: architectures has {others[0]}; only causal language models can be "
                "trained."
            )
        return getattr(transformers, next((name for name in names if name in saved), names[0]))

    def build(
        self, dtype: torch.dtype, attention: str | None = None, experts: str | None = None
    ) -> Any:
        """Its parameters are on the meta device, and its buffers on the CPU."""
        # PyTorch's fused attention has no soft cap, and transformers drops it there in silence.
        if attention is None and getattr(self.text_config, "attn_logit_softcapping", None):
            attention = "eager"
        with torch.random.fork_rng(devices=[]), _parameters_on_meta():
            # Some buffers are drawn at random, and all ranks must have the same.
            torch.default_generator.manual_seed(0)
            return self.cls._from_config(
                copy.deepcopy(self.config),
                dtype=dtype,
                attn_implementation=attention,
                experts_implementation=experts,
            )


def names_of(module: Any) -> dict[str, list[str]]:
    """Each parameter's names, by the first of them. That of a tied table is the embedding's."""
    by_object: dict[int, list[str]] = {}
    embedding = path_of(module, module.get_input_embeddings()) + ".weight"
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names = by_object.setdefault(id(parameter), [])
        names.insert(0 if name == embedding else len(names), name)
    return {names[0]: names for names in by_object.values()}


def path_of(module: Any, part: Any) -> str:
    return str(next(name for name, each in module.named_modules() if each is part))


def put_parameter(module: Any, names: list[str], value: torch.Tensor) -> None:
    for name in names:
        owner, _, leaf = name.rpartition(".")
        module.get_submodule(owner)._parameters[leaf] = value


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    def move(_module: Any, _name: str, parameter: Any) -> Any:
        if parameter is None or parameter.is_meta:
            return None
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(move):
        yield

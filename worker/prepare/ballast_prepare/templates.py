"""Ballast's own chat templates, and data.template."""

import functools
import json
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from .errors import MAX_TEMPLATE, InvalidInputError, one_line

if TYPE_CHECKING:
    import jinja2

PLAIN = r"""{%- for message in messages %}
    {{- message.role | capitalize ~ ':\n' ~ message.content }}
    {{- eos_token ~ '\n' if message.role == 'assistant' and eos_token else '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"""

NONE = r"""{%- for message in messages %}
    {{- message.content }}
    {%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
{%- endfor %}"""

# The wording is the Stanford Alpaca prompt format, which models tuned on it expect exactly.
ALPACA = r"""{%- if messages[0].role != 'system' %}
    {{- 'Below is an instruction that describes a task' }}
    {%- if messages[0].input %}
        {{- ', paired with an input that provides further context' }}
    {%- endif %}
    {{- '. Write a response that appropriately completes the request.\n\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'system' %}
        {{- message.content ~ '\n\n' }}
    {%- elif message.role == 'assistant' %}
        {{- '### Response:\n' ~ message.content ~ eos_token }}
        {%- if not loop.last or not eos_token %}{{ '\n\n' }}{% endif %}
    {%- else %}
        {{- '### Instruction:\n' ~ message.content ~ '\n\n' }}
        {%- if message.input %}{{ '### Input:\n' ~ message.input ~ '\n\n' }}{% endif %}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Response:\n' }}{% endif %}"""


def read_template(choice: str) -> str | None:
    """The Jinja source that data.template stands for; None for auto."""
    named = {"auto": None, "none": NONE, "alpaca": ALPACA}
    if choice in named:
        return named[choice]
    try:
        with Path(choice).open(encoding="utf-8-sig") as file:
            source = file.read(MAX_TEMPLATE + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidInputError(
            f"data.template: {choice} is not auto, none, alpaca or a readable UTF-8 Jinja file "
            f"({one_line(error)})."
        ) from None
    if not source.strip():
        raise InvalidInputError(f"data.template: {choice} is empty.")
    if len(source) > MAX_TEMPLATE:
        raise InvalidInputError(
            f"data.template: {choice} is over the limit of {MAX_TEMPLATE:,} characters."
        )
    return source


def clock(now: datetime | None) -> dict[str, object]:
    """For a template's variables, in place of the real time."""
    return {"strftime_now": now.strftime} if now else {}


@functools.cache
def compile_template(source: str) -> "jinja2.Template":
    """For `bytes`, which has no transformers tokenizer to apply a template for it."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # As in transformers. Jinja's own sorts keys, and escapes for HTML.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.from_string(source, globals={"raise_exception": raise_exception})

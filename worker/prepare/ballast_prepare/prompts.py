"""training.samples, as tokens."""

from .errors import BadRowError, InvalidInputError
from .reports import Json
from .settings import Settings


def encode_prompts(texts: list[str], settings: Settings, *, as_chats: bool) -> Json:
    """Returns Prompts. With `as_chats` they go through the template, as the rows did."""
    from .chat import ChatEncoder  # A job without prompts needs no numpy.

    tokenizer = settings.tokenizer.tokenizer
    template = settings.template or tokenizer.chat_templates.get("default")
    chat = as_chats and ChatEncoder(tokenizer, template, settings.template_name, settings.date)
    prompts = []
    for text in texts:
        try:
            ids = (
                chat.encode_prompt(text)
                if chat
                else tokenizer.encode_with_offsets(text)[0].tolist()
            )
        except BadRowError as error:
            raise InvalidInputError(f"training.samples: {error}") from None
        if tokenizer.bos is not None and ids[:1] != [tokenizer.bos]:
            ids.insert(0, tokenizer.bos)
        prompts.append({"text": text, "ids": ids})
    return {"prompts": prompts, "stop_tokens": [] if tokenizer.eos is None else [tokenizer.eos]}

"""Posts a line as Slack's incoming webhooks take it."""

import html
import json
import urllib.error
import urllib.request
from typing import Any

from .errors import RefusalError
from .news import Json

_TIMEOUT_SECONDS = 20
_MOST_CHARACTERS = 2000


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """The operator has allowed one host, and not wherever that points."""

    def redirect_request(self, *_: Any) -> None:
        return None


def post(delivery: Json) -> str:
    # Slack reads <!channel> and <address|words> in text, unless these three are escaped.
    text = html.escape(delivery["text"][:_MOST_CHARACTERS], quote=False)
    body = json.dumps({"text": text, "mrkdwn": False}).encode()
    request = urllib.request.Request(delivery["url"], body, {"Content-Type": "application/json"})
    try:
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        if error.code < 500 and error.code not in (408, 429):
            raise RefusalError(f"it answered HTTP {error.code}.") from None
        raise
    return ""

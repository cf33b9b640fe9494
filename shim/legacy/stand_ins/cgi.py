"""The two helpers of `cgi` that scripts use outside a web server."""

from __future__ import annotations

import email.message
import html


def escape(s: str, quote: bool = False) -> str:
    text = html.escape(s, quote=False)
    return text.replace('"', "&quot;") if quote else text


def parse_header(line: str) -> tuple[str, dict[str, str]]:
    message = email.message.Message()
    message["content-type"] = line
    (value, _), *parameters = message.get_params() or [("", "")]
    return value, dict(parameters)

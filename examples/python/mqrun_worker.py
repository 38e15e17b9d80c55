"""mqrun's worker protocol. Copy this file beside your handler, and import it before anything prints."""

import base64
import json
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# The real stdout is kept for answers. Prints, also those of C code and children, go to mqrun's log.
_answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
os.dup2(2, 1)
sys.stdout = sys.stderr


class Dead(Exception):
    """Dead-letters the message now. Any other exception retries it."""


@dataclass(frozen=True)
class Message:
    id: str
    topic: str
    tag: str | None
    keys: list[str]
    attempt: int
    sent_at: str
    properties: dict[str, str]
    body: bytes


def _say(**fields: object) -> None:
    print(json.dumps(fields), file=_answers, flush=True)


def _message(fields: dict[str, Any]) -> Message:
    text = fields.get("body")
    fields["body"] = base64.b64decode(fields["body_base64"]) if text is None else text.encode()
    return Message(**{name: fields[name] for name in Message.__annotations__})


def _outcome(error: Exception | None) -> dict[str, object]:
    if error is None:
        return {"outcome": "ack"}
    if isinstance(error, Dead):
        return {"outcome": "dead", "error": str(error)}
    traceback.print_exception(error)
    return {"outcome": "retry", "error": repr(error)}


def _serve(answer: Callable[[dict[str, Any]], dict[str, object]]) -> None:
    _say(ready=True)
    for line in sys.stdin.buffer:
        fields = json.loads(line)
        try:
            said = answer(fields)
        except Exception as error:  # noqa: BLE001 - whatever went wrong, mqrun decides what follows
            said = _outcome(error)
        _say(delivery=fields["delivery"], **said)


def serve(handle: Callable[[Message], object]) -> None:
    """Handles one message at a time, and returns when mqrun has no more."""

    def answer(fields: dict[str, Any]) -> dict[str, object]:
        if "messages" in fields:
            sys.exit("this consumer has `batch`, so call serve_batches")
        handle(_message(fields))
        return _outcome(None)

    _serve(answer)


def serve_batches(handle: Callable[[list[Message]], Sequence[Exception | None] | None]) -> None:
    """For a consumer with `batch`. `handle` returns None to ack all, or an exception or None for each message."""

    def answer(fields: dict[str, Any]) -> dict[str, object]:
        errors = handle([_message(one) for one in fields.get("messages", [fields])])
        return _outcome(None) if errors is None else {"outcomes": [_outcome(error) for error in errors]}

    _serve(answer)

"""mqrun's worker protocol. Copy this file beside your handler, and import it before anything prints."""

import base64
import json
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass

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


def serve(handle: Callable[[Message], object]) -> None:
    """Handles one message at a time, and returns when mqrun has no more."""
    _say(ready=True)
    for line in sys.stdin.buffer:
        fields = json.loads(line)
        delivery = fields["delivery"]
        text = fields.get("body")
        fields["body"] = base64.b64decode(fields["body_base64"]) if text is None else text.encode()
        try:
            handle(Message(**{name: fields[name] for name in Message.__annotations__}))
        except Dead as error:
            _say(delivery=delivery, outcome="dead", error=str(error))
        except Exception as error:  # noqa: BLE001 - whatever went wrong, the message is retried
            traceback.print_exc()
            _say(delivery=delivery, outcome="retry", error=repr(error))
        else:
            _say(delivery=delivery, outcome="ack")

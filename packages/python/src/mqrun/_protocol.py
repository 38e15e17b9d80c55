"""The JSON lines that pass between mqrun and a worker."""

import base64
import json
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ._message import Level, Message, Result


@dataclass(frozen=True)
class Delivery:
    number: int
    messages: list[Message]
    is_batch: bool


class Connection:
    def __init__(self) -> None:
        # The real stdout is kept for answers. Prints, also those of C code and children, go to mqrun's log.
        sys.stdout.flush()
        self._answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        # A child that reads its input must not get the deliveries. And the lock of sys.stdin would abort an exit.
        self._lines = os.fdopen(os.dup(0), "rb")
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        self._lock = threading.Lock()
        self._unanswered: dict[int, Delivery] = {}

    def _say(self, fields: dict[str, object], before: str = "") -> None:
        line = json.dumps(fields, default=str)
        with self._lock:
            self._answers.write(f"{before}{line}\n")
            self._answers.flush()

    def listen(
        self, start: Callable[[Delivery], object], cancel: Callable[[int], object], drain: Callable[[bool], object]
    ) -> None:
        """Says that the worker is ready, and returns when mqrun has no more."""
        # An earlier print may have left its line open.
        self._say({"ready": True, "accepts": ["cancel", "drain"]}, before="\n")
        with self._lines as lines:
            for fields in map(json.loads, lines):
                if "delivery" in fields:
                    start(self._receive(fields))
                elif "draining" in fields:
                    drain(fields["draining"])
                elif delivery := self._unanswered.get(fields.get("cancel")):
                    for message in delivery.messages:
                        message.cancelled.set()
                    cancel(delivery.number)

    def _receive(self, fields: dict[str, Any]) -> Delivery:
        number = fields["delivery"]
        messages = [self._message(number, index, one) for index, one in enumerate(fields.get("messages", [fields]))]
        self._unanswered[number] = Delivery(number, messages, "messages" in fields)
        return self._unanswered[number]

    def _message(self, number: int, index: int, fields: dict[str, Any]) -> Message:
        def log(text: str, level: Level) -> None:
            self._say({"delivery": number, "index": index, "log": text, "level": level})

        return Message(
            fields["body"].encode() if "body" in fields else base64.b64decode(fields["body_base64"]),
            sent_at=datetime.fromisoformat(fields["sent_at"].replace("Z", "+00:00")),
            _log=log,
            **{name: fields[name] for name in ("id", "topic", "tag", "keys", "attempt", "properties")},
        )

    def answer(self, delivery: Delivery, said: Result | list[Result]) -> None:
        """One result stands for all the messages."""
        del self._unanswered[delivery.number]
        if isinstance(said, list) and delivery.is_batch:
            self._say({"delivery": delivery.number, "outcomes": [vars(result) for result in said]})
        else:
            self._say({"delivery": delivery.number, **vars(said[0] if isinstance(said, list) else said)})

"""What a handler gets, and what it can say."""

import base64
import json
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any, Literal

Level = Literal["debug", "info", "warn", "error"]
# What a batch handler returns: None to ack all, or an exception or None for each message.
Errors = Sequence[BaseException | None] | None


class Dead(Exception):
    """Dead-letters the message now. Any other exception retries it."""


class Retry(Exception):
    """Retries the message with no traceback in the log, after `delay` if that is given. A number is seconds."""

    def __init__(self, reason: str, delay: float | timedelta | None = None) -> None:
        super().__init__(reason)
        self._delay = _duration(delay)


def _duration(delay: float | timedelta | None) -> str | None:
    seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay
    return None if seconds is None else f"{max(0, round(seconds * 1000))}ms"


@dataclass(eq=False)
class Message:
    """One message. A test can make its own, as in `Message(b"hello", tag="paid")`."""

    body: bytes
    _: KW_ONLY
    id: str = "test"
    topic: str = "test"
    tag: str | None = None
    keys: list[str] = field(default_factory=list)
    attempt: int = 1
    sent_at: datetime = field(default_factory=lambda: datetime.now(timezone.utc))
    properties: dict[str, str] = field(default_factory=dict)
    #: Set when its timeout or the grace period is over. The handler should then raise.
    cancelled: threading.Event = field(default_factory=threading.Event, repr=False)
    _follow_ups: list[dict[str, Any]] = field(default_factory=list, init=False, repr=False)
    _log: Callable[[str, Level], None] = field(default=lambda text, _: print(text), repr=False)

    def text(self) -> str:
        """The body as text. Raises Dead if it is not UTF-8, since no retry would change it."""
        try:
            return self.body.decode()
        except UnicodeDecodeError as error:
            raise Dead(f"the body is not UTF-8: {error}") from error

    def json(self) -> Any:
        """The body as JSON. Raises Dead if it is not, since no retry would change it."""
        try:
            return json.loads(self.body)
        except ValueError as error:
            raise Dead(f"the body is not JSON: {error}") from error

    def log(self, text: str, level: Level = "info") -> None:
        """Writes one event to mqrun's log, with this message's id."""
        self._log(text, level)

    def send(
        self,
        topic: str,
        body: str | bytes,
        *,
        broker: str | None = None,
        tag: str | None = None,
        keys: Sequence[str] = (),
        properties: Mapping[str, str] | None = None,
        delay: float | timedelta | None = None,
        exchange: str | None = None,
        routing_key: str | None = None,
    ) -> None:
        """Has mqrun send this once the handler has succeeded, and before the ack. A number is seconds."""
        fields = {
            "topic": topic,
            "body": body if isinstance(body, str) else None,
            "body_base64": None if isinstance(body, str) else base64.b64encode(body).decode(),
            "broker": broker,
            "tag": tag,
            "keys": [keys] if isinstance(keys, str) else [str(key) for key in keys] or None,
            "properties": {name: str(value) for name, value in properties.items()} if properties else None,
            "delay": _duration(delay),
            "exchange": exchange,
            "routing_key": routing_key,
        }
        self._follow_ups.append({name: value for name, value in fields.items() if value is not None})


@dataclass(frozen=True)
class Result:
    """What mqrun is told about one message. The fields are those of the worker protocol."""

    outcome: Literal["ack", "retry", "dead"]
    error: str | None = None
    delay: str | None = None
    send: list[dict[str, Any]] | None = None


def failure(message: Message, error: BaseException) -> Result:
    if isinstance(error, Dead):
        return Result("dead", str(error))
    if isinstance(error, Retry):
        return Result("retry", str(error), error._delay)
    message.log("".join(traceback.format_exception(error)), "error")
    return Result("retry", repr(error))


def results(messages: list[Message], given: list[Message], errors: Errors) -> list[Result]:
    """`given` is the handler's own copy of the list, which it may have sorted."""
    errors = [None] * len(messages) if errors is None else list(errors)
    if len(errors) != len(messages):
        raise ValueError(f"the handler returned {len(errors)} results for {len(messages)} messages")
    if given != messages and any(error is not None for error in errors):
        raise ValueError("the handler changed its list, so nobody can tell which messages have failed")
    return [
        Result("ack", send=message._follow_ups or None) if error is None else failure(message, error)
        for message, error in zip(messages, errors, strict=True)
    ]


def only(messages: list[Message]) -> Message:
    """mqrun runs the messages of a batch that fails one at a time, so this mistake loses nothing."""
    if len(messages) > 1:
        raise Retry("this consumer has `batch`, so call serve_batches")
    return messages[0]

"""Runs handlers that are plain functions."""

import inspect
import os
import queue
import threading
import traceback
from collections.abc import Callable

from ._message import Errors, Message, Result, failure, only, results
from ._protocol import Connection, Delivery

Handler = Callable[[Message], object]
BatchHandler = Callable[[list[Message]], Errors]
Hook = Callable[[], object]


def _attempt(handle: BatchHandler, messages: list[Message]) -> Result | list[Result]:
    try:
        given = list(messages)
        return results(messages, given, handle(given))
    except Exception as error:  # noqa: BLE001 - whatever went wrong, mqrun decides what follows
        return failure(messages[0], error)


def _singly(handle: Handler) -> BatchHandler:
    def handle_one(messages: list[Message]) -> None:
        # It would be acked without having run.
        if inspect.isawaitable(handle(only(messages))):
            raise TypeError("an async handler needs mqrun.aio")

    return handle_one


def run(handle: Handler, message: Message) -> Result:
    """For a unit test: runs a handler as a worker would."""
    return run_batch(_singly(handle), [message])[0]


def run_batch(handle: BatchHandler, messages: list[Message]) -> list[Result]:
    """Like `run`, for a batch handler."""
    said = _attempt(handle, messages)
    return said if isinstance(said, list) else [said] * len(messages)


def serve(
    handle: Handler,
    *,
    setup: Hook | None = None,
    close: Hook | None = None,
    draining: Callable[[bool], object] | None = None,
) -> None:
    """Handles messages until mqrun has no more. Each has a thread, which is the caller's if they come one at a time.

    `setup` runs before the worker is ready, and `close` after the last handler. `draining` is called on another
    thread, with True when the consumer begins to drain and with False when it runs again.
    """
    serve_batches(_singly(handle), setup=setup, close=close, draining=draining)


def serve_batches(
    handle: BatchHandler,
    *,
    setup: Hook | None = None,
    close: Hook | None = None,
    draining: Callable[[bool], object] | None = None,
) -> None:
    """Like `serve`, for a consumer with `batch`. `handle` returns None, or an exception or None for each message."""
    connection = Connection()
    deliveries: queue.SimpleQueue[Delivery | None] = queue.SimpleQueue()

    idle_threads = threading.Semaphore(1)
    others: list[threading.Thread] = []

    def start(delivery: Delivery) -> None:
        # Its timeout is running, so it must not wait for another's thread.
        if not idle_threads.acquire(blocking=False):
            others.append(start_thread(work))
        deliveries.put(delivery)

    def listen() -> None:
        connection.listen(start, lambda _: None, draining or (lambda _: None))
        deliveries.put(None)

    def work() -> None:
        while delivery := deliveries.get():
            said = _attempt(handle, delivery.messages)
            idle_threads.release()
            connection.answer(delivery, said)
        deliveries.put(None)

    if setup:
        setup()
    try:
        start_thread(listen)
        work()
        for thread in others:
            thread.join()
    finally:
        if close:
            close()


def start_thread(task: Hook) -> threading.Thread:
    def exit_on_error() -> None:
        try:
            task()
        except BaseException:  # noqa: BLE001 - a worker that lacks a thread would leave messages to time out
            traceback.print_exc()
            os._exit(1)

    thread = threading.Thread(target=exit_on_error, daemon=True)
    thread.start()
    return thread

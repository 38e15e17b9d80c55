"""Runs handlers that are coroutines, each in a task of its own."""

import asyncio
from collections.abc import Awaitable, Callable

from ._message import Errors, Message, Result, Retry, failure, only, results
from ._protocol import Connection, Delivery
from ._threads import start_thread

__all__ = ["run", "run_batch", "serve", "serve_batches"]

Handler = Callable[[Message], Awaitable[object]]
BatchHandler = Callable[[list[Message]], Awaitable[Errors]]
Hook = Callable[[], Awaitable[object]]


async def _attempt(handle: BatchHandler, messages: list[Message]) -> Result | list[Result]:
    try:
        given = list(messages)
        return results(messages, given, await handle(given))
    except Exception as error:  # noqa: BLE001 - whatever went wrong, mqrun decides what follows
        return failure(messages[0], error)


def _singly(handle: Handler) -> BatchHandler:
    async def handle_one(messages: list[Message]) -> None:
        await handle(only(messages))

    return handle_one


async def run(handle: Handler, message: Message) -> Result:
    """For a unit test: runs a handler as a worker would."""
    return (await run_batch(_singly(handle), [message]))[0]


async def run_batch(handle: BatchHandler, messages: list[Message]) -> list[Result]:
    """Like `run`, for a batch handler."""
    said = await _attempt(handle, messages)
    return said if isinstance(said, list) else [said] * len(messages)


async def serve(
    handle: Handler,
    *,
    setup: Hook | None = None,
    close: Hook | None = None,
    draining: Callable[[bool], object] | None = None,
) -> None:
    """Handles messages, many at once, until mqrun has no more. At a timeout, the handler's task is cancelled.

    `setup` runs before the worker is ready, and `close` after the last handler. `draining` is called with True when
    the consumer begins to drain and with False when it runs again.
    """
    await serve_batches(_singly(handle), setup=setup, close=close, draining=draining)


async def serve_batches(
    handle: BatchHandler,
    *,
    setup: Hook | None = None,
    close: Hook | None = None,
    draining: Callable[[bool], object] | None = None,
) -> None:
    """Like `serve`, for a consumer with `batch`. `handle` returns None, or an exception or None for each message."""
    connection = Connection()
    soon = asyncio.get_running_loop().call_soon_threadsafe
    tasks: dict[int, asyncio.Task[Result | list[Result]]] = {}
    ended = asyncio.Event()

    def start(delivery: Delivery) -> None:
        tasks[delivery.number] = asyncio.create_task(_attempt(handle, delivery.messages))
        tasks[delivery.number].add_done_callback(lambda _: answer(delivery))

    def answer(delivery: Delivery) -> None:
        task = tasks.pop(delivery.number)
        said = failure(delivery.messages[0], Retry("cancelled")) if task.cancelled() else task.result()
        connection.answer(delivery, said)

    def cancel(number: int) -> None:
        if task := tasks.get(number):
            task.cancel()

    def listen() -> None:
        connection.listen(
            lambda delivery: soon(start, delivery),
            lambda number: soon(cancel, number),
            lambda is_draining: draining and soon(draining, is_draining),
        )
        soon(ended.set)

    if setup:
        await setup()
    try:
        start_thread(listen)
        await ended.wait()
        await asyncio.gather(*tasks.values(), return_exceptions=True)
    finally:
        if close:
            await close()

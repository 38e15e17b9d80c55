"""The conformance suite's worker. Each body says what to do, and a success sends an echo of the message."""

import asyncio
import os
import subprocess
import sys
import threading

import mqrun
import mqrun.aio

draining = threading.Event()


def must_wait(message):
    is_first = message.attempt == 1
    match message.body:
        case b"later" if is_first:
            raise mqrun.Retry("not yet", delay=1)
        case b"throw" if is_first:
            raise RuntimeError("it broke")
        case b"dead":
            raise mqrun.Dead("told to die")
        case b"json":
            message.json()
        case b"child":
            subprocess.run("cat", check=True)
    return message.body == b"drain" or (message.body == b"hang" and is_first)


def echo(message):
    seen = {"id": message.id, "topic": message.topic, "attempt": message.attempt, "pid": os.getpid()}
    seen["sent_at"] = round(message.sent_at.timestamp() * 1000)
    message.send("echoes", message.body, tag=message.tag, keys=message.keys, properties=message.properties | seen)
    print('{"ready": true} is only a print')


def handle(message):
    if must_wait(message):
        message.log("it waits", "warn")
        while not (message.body == b"drain" and draining.is_set()):
            if message.cancelled.wait(0.01):
                raise mqrun.Retry("cancelled")
    echo(message)


async def handle_async(message):
    if must_wait(message):
        message.log("it waits", "warn")
        while not (message.body == b"drain" and draining.is_set()):
            await asyncio.sleep(0.01)
    echo(message)


def handle_batch(messages):
    if len(messages) > 1 and any(message.body == b"whole" for message in messages):
        raise RuntimeError("the batch broke")

    if any(message.body == b"sort" for message in messages):
        messages.reverse()

    def error_of(message):
        try:
            return handle(message)
        except (RuntimeError, mqrun.Dead, mqrun.Retry) as error:
            return error

    return [error_of(message) for message in messages]


def note_drain(is_draining):
    print("draining is", str(is_draining).lower())
    draining.set() if is_draining else draining.clear()


is_batched = "BATCH" in os.environ
if sys.argv[1] == "threads":
    serve, handler = (mqrun.serve_batches, handle_batch) if is_batched else (mqrun.serve, handle)
    serve(handler, setup=lambda: print("set up"), close=lambda: print("closed"), draining=note_drain)
else:

    async def handle_batch_async(messages):
        return handle_batch(messages)

    serve, handler = (mqrun.aio.serve_batches, handle_batch_async) if is_batched else (mqrun.aio.serve, handle_async)
    hooks = {"setup": lambda: asyncio.to_thread(print, "set up"), "close": lambda: asyncio.to_thread(print, "closed")}
    asyncio.run(serve(handler, draining=note_drain, **hooks))

"""Write a worker for mqrun. `mqrun.aio` has the same for asyncio."""

from ._message import Dead, Message, Result, Retry
from ._threads import run, run_batch, serve, serve_batches

__all__ = ["Dead", "Message", "Result", "Retry", "run", "run_batch", "serve", "serve_batches"]

"""Run blocking calls without blocking other requests or the server's shutdown."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import anyio
from starlette.types import ASGIApp, Receive, Scope, Send

from scoreline.web.schemas import Problem, build_json_response


async def run_in_thread[*Arguments, T](
    function: Callable[[*Arguments], T], *arguments: *Arguments, limiter: anyio.CapacityLimiter | None = None
) -> T:
    """Cancellation at shutdown abandons the thread. That is safe, since every database write is a transaction."""
    return await anyio.to_thread.run_sync(function, *arguments, abandon_on_cancel=True, limiter=limiter)


class ShutdownMiddleware:
    """Responds with 503 to a request that uvicorn cancels at shutdown, which it would otherwise log as a 500."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except asyncio.CancelledError:
            problem = Problem("The server shut down during the request. Retry it, with the same key if it had one.")
            with suppress(RuntimeError):  # a download has already sent its headers, so it is truncated instead
                await build_json_response(problem, 503)(scope, receive, send)

"""Stream a job's results as a file.

The file is sent while it is written. With a temporary file, a large export would send nothing for longer than the
read timeouts of clients and proxies.
"""

import io
import re
from collections.abc import Buffer
from contextlib import suppress
from pathlib import PurePath
from typing import IO, cast
from urllib.parse import quote

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from scoreline.db import source_files
from scoreline.db.database import Database
from scoreline.db.jobs import Status
from scoreline.files.writers import serialize_results
from scoreline.web.download_columns import read_download_batches
from scoreline.web.threads import run_in_thread

_BLOCK_BYTES = 1 << 16
# Concurrent downloads are limited, so a client that stops reading must not keep its slot.
_SEND_TIMEOUT_SECONDS = 60


class _ClientLostError(Exception):
    """The client disconnected or stopped reading."""


class DownloadResponse(Response):
    """A failure before the first block is an error response. A later one aborts the transfer."""

    def __init__(self, database: Database, job: Status, format: str, limiter: anyio.CapacityLimiter) -> None:
        super().__init__()
        self._database = database
        self._job = job
        self._format = format
        self._limiter = limiter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(_ClientLostError):
            await run_in_thread(self._write_response, Request(scope, receive), send, limiter=self._limiter)

    def _write_response(self, request: Request, send: Send) -> None:
        source_file = source_files.get_source_file(self._database, self._job.id)
        schema, batches = read_download_batches(self._database, self._job, source_file)
        body = _ResponseBody(request, send, self._build_file_name(source_file))
        serialize_results(cast("IO[bytes]", body), batches, schema, self._format)
        body.send_buffer(more_body=False)

    def _build_file_name(self, source_file: source_files.SourceFile | None) -> str:
        source_name = source_file.file_name if source_file else None
        stem = PurePath(source_name.removesuffix(".gz")).stem if source_name else f"job-{self._job.id}"
        return re.sub(r"[^\w .()-]", "_", f"{stem}-scored.{self._format}")


class _ResponseBody(io.RawIOBase):
    """A writable stream, for use in a worker thread, that sends its content as an ASGI response."""

    def __init__(self, request: Request, send: Send, file_name: str) -> None:
        self._request, self._send, self._buffer = request, send, bytearray()
        disposition = f"attachment; filename*=UTF-8''{quote(file_name)}".encode()
        self._unsent_headers = [(b"content-type", b"application/octet-stream"), (b"content-disposition", disposition)]

    def writable(self) -> bool:
        return True

    def write(self, data: Buffer) -> int:
        self._buffer += data
        if len(self._buffer) >= _BLOCK_BYTES:
            self.send_buffer(more_body=True)
        return memoryview(data).nbytes

    def send_buffer(self, *, more_body: bool) -> None:
        content, self._buffer = bytes(self._buffer), bytearray()
        anyio.from_thread.run(self._send_content, content, more_body)

    async def _send_content(self, content: bytes, more_body: bool) -> None:
        if await self._request.is_disconnected():
            raise _ClientLostError
        with anyio.move_on_after(_SEND_TIMEOUT_SECONDS) as timeout_scope:
            if headers := self._unsent_headers:
                self._unsent_headers = []
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": content, "more_body": more_body})
        if timeout_scope.cancelled_caught:
            raise _ClientLostError

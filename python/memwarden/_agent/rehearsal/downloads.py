"""Downloads: letting an HTTP client past the containment, and keeping what it gets for the next rehearsal."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from ..core.hooks import REHEARSAL, Hook
from ..core.patching import around
from . import findings

# The tracer lets a thread make one connection after it has looked for this path. See `network.rs`.
HTTP_PERMIT = "/proc/memwarden-http"
# `uploads.py` limits these clients to reads. An asynchronous client connects from a separate task, whose stack shows
# only the library that makes the connection.
HTTP_CLIENTS = ("http.", "urllib3.", "httpcore.", "httpcore2.", "aiohttp.", "aiohappyeyeballs.", "anyio.")
# A smaller file is quick to fetch again, and a larger one would push all else out of the cache.
MIN_KEPT_BYTES, MAX_KEPT_BYTES = 256 << 10, 4 << 30


def place_for(*identity: object) -> str:
    """Returns the path in the cache for the file that these values identify."""
    import hashlib

    return f"{findings.cache}/downloads/{hashlib.sha256(ascii(identity).encode()).hexdigest()}"


def is_kept(place: str) -> bool:
    # The file is touched, since the cache drops the least recently used files.
    with suppress(OSError):
        os.utime(place)
        return True
    return False


def _draft_for(place: str) -> str:
    return f"{place}.{os.urandom(4).hex()}"


@contextmanager
def keeping(place: str) -> Iterator[BinaryIO]:
    """Opens a file for writing. It enters the cache only if the `with` block ends without an error."""
    try:
        with open(draft := _draft_for(place), "w+b") as file:
            yield file
        os.rename(draft, place)
    finally:
        with suppress(OSError):
            os.unlink(draft)


class _Copier:
    """Reads a response's body as its own file would, and keeps it if it is read to its end."""

    def __init__(self, body: Any, place: str, length: int) -> None:
        self.body, self.place, self.length, self.draft = body, place, length, _draft_for(place)

    def _copy(self, data: Any) -> Any:
        with suppress(OSError):
            with open(self.draft, "ab") as file:
                file.write(data)
                is_whole = file.tell() == self.length
            if is_whole:
                os.rename(self.draft, self.place)
        return data

    def readinto(self, buffer: Any) -> int:
        count: int = self.body.readinto(buffer)
        self._copy(memoryview(buffer)[:count])
        return count

    def close(self) -> None:
        self.body.close()
        with suppress(OSError):
            os.unlink(self.draft)

    def __getattr__(self, name: str) -> Any:
        own = getattr(self.body, name)
        return (lambda *args: self._copy(own(*args))) if name in ("read", "read1", "readline") else own


def _keep_responses(module: Any) -> None:
    @around(module.HTTPConnection, "putrequest")
    def _(send: Any, self: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
        # The query is left out of the cache's key, since a signed URL differs each time. The file's ETag does not.
        self._memwarden_path = url.partition("?")[0] if method == "GET" else None
        return send(self, method, url, *args, **kwargs)

    @around(module.HTTPConnection, "getresponse")
    def _(receive: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        response, path = receive(self, *args, **kwargs), getattr(self, "_memwarden_path", None)
        version = [response.getheader(it) for it in ("ETag", "Last-Modified", "Content-Encoding")]
        if (
            path
            and response.status == 200
            and any(version[:2])
            and MIN_KEPT_BYTES <= (response.length or 0) <= MAX_KEPT_BYTES
        ):
            place = place_for(self.host, path, version, response.length)
            if not is_kept(place):
                response.fp = _Copier(response.fp, place, response.length)
                return response
            response.fp.close()
            response.fp = open(place, "rb")  # noqa: SIM115
            # The body is still on its way, so the connection can't serve another request.
            if self.sock is not None:
                self.sock.close()
                self.sock = None
        return response


def _permit_http_clients(module: Any) -> None:
    def connect(original: Any, self: Any, address: Any) -> Any:
        frame: Any = sys._getframe()
        while frame is not None and not str(frame.f_globals.get("__name__")).startswith(HTTP_CLIENTS):
            frame = frame.f_back
        if frame is not None:
            os.access(HTTP_PERMIT, os.F_OK)
        return original(self, address)

    for name in ("connect", "connect_ex"):
        around(module.socket, name)(connect)


HOOKS = (Hook(REHEARSAL, "socket", _permit_http_clients), Hook(REHEARSAL, "http.client", _keep_responses))

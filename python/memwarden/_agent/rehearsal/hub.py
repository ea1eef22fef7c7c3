"""Models on the Hugging Face Hub. A rehearsal needs the shapes of their weights, and not the values.

So a file of weights is made as a sparse one, with only its index and its small tensors of integers. It goes where the
real one would, in the job's own copy of the files, which vanishes with the rehearsal.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from ..core.hooks import REHEARSAL, Hook
from ..core.patching import around
from . import downloads, findings

# Other files in PyTorch's format may hold data, whose values matter.
PYTORCH_WEIGHTS = re.compile(r"(^|/)(\w*pytorch_model|adapter_model|consolidated)[\w.-]*\.(bin|pth)$")
# A smaller file is fetched whole.
MIN_SPARSE_BYTES = 4 << 20
# Position numbers, and the settings of a quantised layer, are in tensors no larger than this.
MAX_FETCHED_TENSOR_BYTES = 32 << 10
# The safetensors format's limit on a header, and the size of a first request that covers most headers.
MAX_HEADER_BYTES, FIRST_REQUEST_BYTES = 100_000_000, 64 << 10
# A zip member's own header, with PyTorch's padding, is shorter than this.
ZIP_HEADER_BYTES = 512
PARALLEL_REQUESTS, TIMEOUT_S, CHUNK_BYTES = 8, 30, 64 << 10


class _Whole(Exception):
    """The file must be downloaded whole after all."""


@contextmanager
def _response(url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """Uses the Hub's own client, which has the user's proxy and certificates. Older versions use `requests`."""
    utils = sys.modules["huggingface_hub.utils"]
    session = utils.get_session()
    if is_httpx := callable(getattr(session, "stream", None)):
        opened = session.stream("GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_S)
    else:
        opened = session.get(url, headers=headers, stream=True, timeout=TIMEOUT_S)
    with opened as response:
        utils.hf_raise_for_status(response)
        yield response, (response.iter_bytes if is_httpx else response.iter_content)(CHUNK_BYTES)


class _Sparse:
    """A remote file. Each part that is read is also written to the same place in a local one."""

    def __init__(self, url: str, headers: dict[str, str], size: int, file: BinaryIO) -> None:
        self.url, self.headers, self.size, self.file, self.position = url, headers, size, file, 0
        file.truncate(size)

    def fetch(self, start: int, end: int) -> bytes:
        end, data = min(end, self.size), bytearray()
        if start >= end:
            return b""
        headers = {**self.headers, "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with _response(self.url, headers) as (response, chunks):
            # A server that ignores `Range` sends the file from its start, which is enough for a header.
            if response.status_code != 206 and start:
                raise _Whole
            while len(data) < end - start and (chunk := next(chunks, b"")):
                data += chunk
        if len(data) < end - start:
            raise ConnectionError(f"the Hub sent {len(data)} of {end - start} bytes")
        os.pwrite(self.file.fileno(), data[: end - start], start)
        return bytes(data[: end - start])

    def fetch_all(self, ranges: list[tuple[int, int]]) -> None:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            list(pool.map(lambda it: self.fetch(*it), ranges))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def tell(self) -> int:
        return self.position

    def read(self, count: int = -1) -> bytes:
        data = self.fetch(self.position, self.size if count < 0 else self.position + count)
        self.position += len(data)
        return data


def _fill_safetensors(remote: _Sparse) -> None:
    header = remote.fetch(0, FIRST_REQUEST_BYTES)
    end = 8 + int.from_bytes(header[:8], "little")
    if end > min(MAX_HEADER_BYTES, remote.size):
        raise _Whole
    try:
        tensors = json.loads((header if end <= len(header) else remote.fetch(0, end))[8:end])
        tensors.pop("__metadata__", None)
        places = [it["data_offsets"] for it in tensors.values() if it["dtype"].startswith(("I", "U", "BOOL"))]
        small = [(end + first, end + last) for first, last in places if last - first <= MAX_FETCHED_TENSOR_BYTES]
    except (AttributeError, KeyError, TypeError, ValueError):
        # The loader will say what is wrong with it.
        raise _Whole from None
    remote.fetch_all(small)


def _fill_zip(remote: _Sparse) -> None:
    import zipfile

    # PyTorch's older format has no index.
    if remote.fetch(0, 2) != b"PK":
        raise _Whole
    try:
        members = zipfile.ZipFile(remote).infolist()
    except zipfile.BadZipFile:
        raise _Whole from None
    lengths = [it.compress_size * ("/data/" not in it.filename or it.compress_size <= 8 << 10) for it in members]
    starts = [it.header_offset for it in members]
    remote.fetch_all(
        [(start, start + ZIP_HEADER_BYTES + length) for start, length in zip(starts, lengths, strict=True)]
    )


def _filler(name: str, url: str, size: int) -> Callable[[_Sparse], None] | None:
    if size < MIN_SPARSE_BYTES or "/datasets/" in url or _is_dataset():
        return None
    return _fill_safetensors if name.endswith(".safetensors") else _fill_zip if PYTORCH_WEIGHTS.search(name) else None


def _is_dataset() -> bool:
    """Looks up the stack for `repo_type`, since a CDN's URL does not show the kind of repository."""
    frame: Any = sys._getframe()
    while frame is not None and "repo_type" not in frame.f_code.co_varnames:
        frame = frame.f_back
    return frame is not None and frame.f_locals.get("repo_type") not in (None, "model")


def _next_data(file: int, position: int) -> int | None:
    with suppress(OSError):
        return os.lseek(file, position, os.SEEK_DATA)
    return None


def _copy_with_holes(source: str, target: Any) -> None:
    with open(source, "rb") as reading, open(target, "wb") as writing:
        writing.truncate(os.fstat(reading.fileno()).st_size)
        end = 0
        while (start := _next_data(reading.fileno(), end)) is not None:
            end = min(os.lseek(reading.fileno(), start, os.SEEK_HOLE), start + (CHUNK_BYTES << 4))
            writing.seek(start)
            writing.write(os.pread(reading.fileno(), end - start, start))


def _hook_downloads(module: Any) -> None:
    @around(module, "_download_to_tmp_and_move")
    def _(download: Any, *args: Any, **given: Any) -> None:
        target, size = given.get("destination_path"), given.get("expected_size")
        if args or not (target and size) or (target.exists() and not given.get("force_download")):
            return download(*args, **given)  # type: ignore[no-any-return]
        url, name = given["url_to_download"], given["filename"]
        # In the Hub's own cache, a file is named after its ETag.
        tag, fill = given.get("etag") or given["incomplete_path"].name, _filler(name, url, size)
        if fill is not None:
            with suppress(_Whole):
                if not downloads.is_kept(place := downloads.place_for("sparse", tag, size)):
                    with downloads.keeping(place) as file:
                        fill(_Sparse(url, given["headers"], size, file))
                findings.tell_once(
                    {"assumed": "no size depends on the values of the Hub's weights, which were not downloaded"}
                )
                return _copy_with_holes(place, target)
        if downloads.is_kept(place := downloads.place_for(tag, size)):
            return _copy_with_holes(place, target)
        download(**given)
        with suppress(OSError):
            if size <= downloads.MAX_KEPT_BYTES:
                with downloads.keeping(place) as file:
                    _copy_with_holes(target, file.name)


HOOKS = (Hook(REHEARSAL, "huggingface_hub.file_download", _hook_downloads),)

"""Reach files behind a URL through fsspec. A failure is an error, never a skipped image."""

import os
import pickle
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

from earsweep.core.errors import EarsweepError, first_line, missing_extra

BLOCK = 2**22  # bytes of an archive that are fetched at once to list it

_OBJECT_STORES = {"s3", "s3a", "gs", "gcs"}  # they list all that lies below a prefix in one go
_VERSION_FIELDS = ("size", "ETag", "etag", "mtime", "created")


class Store(NamedTuple):
    """The file system behind a URL."""

    url: str
    nonce: bytes  # random, so that no reading of DATA takes over the connection of an earlier one
    options: bytes  # fsspec's configuration, pickled, since a reader process lacks what a program has set

    @property
    def protocols(self) -> set[str]:
        """The URL's protocol, or those of a chain such as `simplecache::s3://bucket`."""
        return {part.partition("://")[0].lower() for part in self.url.split("::")}

    @property
    def suits_processes(self) -> bool:
        return "memory" not in self.protocols

    @contextmanager
    def connected(self, path: str = "") -> Iterator[Any]:
        """Give the fsspec file system, and explain any error in using it."""
        try:
            shared = _connect(self, 0)[0]
            yield shared if shared.async_impl else _connect(self, threading.get_ident())[0]
        except (EarsweepError, MemoryError):
            raise
        except Exception as error:  # each protocol's library has its own
            cause = "no such file or folder" if isinstance(error, FileNotFoundError) else first_line(error)
            what = path if path and not self.url.endswith(path) else "it"
            raise EarsweepError(
                f"{self.url}: cannot read {what} ({cause}). Check the URL, the connection and the "
                "credentials. Finished work is kept: run the same command again."
            ) from error


class RemoteFile(NamedTuple):
    """A file or a folder in a store."""

    store: Store
    path: str  # as fsspec takes it
    problem: str = ""  # why it must not be read

    @property
    def name(self) -> str:
        is_web = self.path.startswith(("http://", "https://"))
        return (self.path.partition("?")[0] if is_web else self.path).rstrip("/").rpartition("/")[2]

    def __str__(self) -> str:
        protocol = self.store.url.partition("://")[0]
        return self.path if "://" in self.path else f"{protocol}://{self.path.lstrip('/')}"

    def below(self, path: str) -> "RemoteFile":
        return RemoteFile(self.store, f"{self.path.rstrip('/')}/{path}")

    def info(self) -> dict[str, Any]:
        with self.store.connected(self.path) as system:
            return system.info(self.path)

    def version(self) -> tuple[Any, ...]:
        """Return the size, and after it whatever else changes when the file is replaced."""
        return tuple(map(self.info().get, _VERSION_FIELDS))


@lru_cache(64)
def _connect(store: Store, thread: int) -> tuple[Any, str]:
    """Return the file system and the URL's path in it. Threads share only an asynchronous one."""
    import fsspec

    if unknown := sorted(store.protocols - {*fsspec.available_protocols(), *fsspec.registry}):
        raise EarsweepError(f"{store.url}: fsspec knows no protocol `{unknown[0]}`. Check the URL.")
    fsspec.config.conf.update(pickle.loads(store.options))
    try:
        return fsspec.url_to_fs(store.url, skip_instance_cache=True, use_listings_cache=False)
    except ImportError as error:
        if store.protocols & {"s3", "s3a"}:
            raise missing_extra(f"{store.url}: s3fs, which reads it,", "s3") from error
        raise EarsweepError(f"{store.url}: its protocol needs a library. {first_line(error)}.") from error


def open_url(url: str) -> RemoteFile:
    import fsspec

    store = Store(url, os.urandom(8), pickle.dumps(fsspec.config.conf))
    with store.connected():
        return RemoteFile(store, _connect(store, 0)[1])


def files_below(folder: RemoteFile) -> Iterator[tuple[str, int]]:
    """Yield the relative path and the size of each file below a folder."""
    prefix = folder.path.rstrip("/") + "/"
    with folder.store.connected() as system:
        at_once = folder.store.protocols <= _OBJECT_STORES
        pending = [folder.path]
        while pending:
            path = pending.pop()
            # Elsewhere, `find` passes in silence over a folder that it cannot list.
            for entry in system.find(path, detail=True).values() if at_once else system.ls(path, detail=True):
                name = entry["name"]
                if not name.startswith(prefix) or len(name.rstrip("/")) <= len(path.rstrip("/")):
                    continue
                if entry["type"] != "directory" and not name.endswith("/"):
                    yield name[len(prefix) :], entry.get("size") or 0
                elif not at_once:
                    pending.append(name)


def fetch(parts: Sequence[tuple[RemoteFile, range | None]]) -> list[bytes]:
    """Fetch ranges of files of one store concurrently. None stands for a whole file."""
    if not parts:
        return []
    store = parts[0][0].store
    starts = [None if span is None else span.start for _, span in parts]
    stops = [None if span is None else span.stop for _, span in parts]
    with store.connected() as system:
        results = system.cat_ranges([file.path for file, _ in parts], starts, stops, on_error="return")
    for (file, span), result in zip(parts, results, strict=True):
        with store.connected(file.path):
            if isinstance(result, BaseException):
                raise result
            if span is not None and len(result) != len(span):
                raise OSError(f"{len(result):,} bytes came where {len(span):,} were asked for")
    return results


def open_remote(file: RemoteFile, size: int | None) -> BinaryIO:
    """Open a file to read and seek in it. Unlike one from fsspec's `open`, it fails as `fetch` does."""
    from fsspec.spec import AbstractBufferedFile

    if size is None:
        raise EarsweepError(f"{file}: its server does not tell its size. Download it, and give the file.")

    class Fetched(AbstractBufferedFile):
        def _fetch_range(self, start: int, end: int) -> bytes:
            return fetch([(file, range(start, end))])[0]

        def seek(self, loc: int, whence: int = 0) -> int:
            try:
                return super().seek(loc, whence)
            except ValueError as error:  # zipfile tells a short file by an OSError, as a file on disk raises
                raise OSError(error) from error

    return Fetched(None, file.path, block_size=BLOCK, size=size)

"""The connection: transactions, and errors that a user can act on.

The journal is SQLite's rollback journal. Its write-ahead log needs shared memory, so it corrupts a file that two
machines open over a network.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from truetune.core.errors import InputError
from truetune.store import schema
from truetune.store.lock import require_locks

_PATIENCE_S = 60
_WRITE_AHEAD_LOG = b"\2\2"  # in bytes 18 and 19 of the file


class Database:
    """One connection, for one thread. Others, in any process, may have the same file open."""

    def __init__(self, path: Path | None, read_only: bool) -> None:
        self._place = str(path or "the store")
        if path and os.path.isdir(path):
            raise InputError(f"{path} is a folder. Name a file in it, such as {path / 'truetune.db'}.")
        if path and read_only and not os.path.exists(path):
            raise InputError(f"{path} does not exist. Give the file that a tuning wrote with --db.")
        with self._explained():
            if path and not read_only:
                path.parent.mkdir(parents=True, exist_ok=True)
                require_locks(path.parent)
            address = _uri(path, read_only)
            self._connection = sqlite3.connect(address, timeout=_PATIENCE_S, uri=True, isolation_level=None)
            try:
                self._prepare(read_only)
            except BaseException:
                self._connection.close()
                raise

    def _prepare(self, read_only: bool) -> None:
        current = schema.version_of(self._connection, self._place) == schema.VERSION
        self._connection.execute("PRAGMA synchronous = NORMAL")
        if not read_only:
            self._leave_write_ahead_log()
        if current:
            return
        if read_only:  # an older file is upgraded in memory
            file, self._connection = self._connection, sqlite3.connect(":memory:", isolation_level=None)
            file.backup(self._connection)
            file.close()
        with self.transaction() as connection:
            schema.upgrade(connection, self._place)

    def _leave_write_ahead_log(self) -> None:
        """Convert a store of an older release. If another process has it open, a later run will."""
        try:
            self._connection.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[sqlite3.Connection]:
        """One inside another is part of the outer."""
        with self._explained():
            if self._connection.in_transaction:
                yield self._connection
                return
            try:
                self._connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield self._connection
                self._connection.commit()
            finally:
                self._connection.rollback()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CANTOPEN) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                raise self._damaged(error) from None
            raise InputError(
                f"{self._place} cannot be used: {error}. Finished trials are kept. "
                "Check its disk and permissions, or choose another file."
            ) from None

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Report a row that does not decode as damage. Outside this block, such an error is a fault of ours."""
        try:
            yield
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> InputError:
        return InputError(
            f"{self._place} is damaged, or is not a truetune store ({error}). Move it aside, or choose another file."
        )

    def close(self) -> None:
        self._connection.close()


def _uri(path: Path | None, read_only: bool) -> str:
    if path is None:
        return "file::memory:"
    uri = path.absolute().as_uri()
    return f"{uri}?{_reading_mode(path)}" if read_only else uri


def _reading_mode(path: Path) -> str:
    """Return how to read a store without changing what it holds or leaving files beside it."""
    if os.path.exists(f"{path}-wal"):
        return "mode=ro"
    try:
        require_locks(path.parent)
    except InputError:  # so nobody can be writing it
        return "immutable=1"
    except OSError:  # a folder that we may not write, where SQLite could not create an older store's log
        with path.open("rb") as file:
            return "immutable=1" if file.read(20).endswith(_WRITE_AHEAD_LOG) else "mode=ro"
    return "mode=rw"  # lets SQLite undo the half-written transaction of a tuner that was killed

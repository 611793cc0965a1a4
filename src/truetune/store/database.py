"""The connection: transactions, and errors that a user can act on.

The journal is SQLite's rollback journal. Its write-ahead log needs shared memory, so it corrupts a file that two
machines open over a network.
"""

import functools
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from random import SystemRandom

from truetune.core.errors import InputError
from truetune.store import schema
from truetune.store.lock import require_locks

_PATIENCE_S = 60  # how long to wait for another writer
_SOLE_USE_S = 10  # how long an upgrade from format 1 waits for all other users to close the file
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
            self._connection = _connect(path, read_only)
            try:
                if schema.version_of(self._connection, self._place) < schema.VERSION:
                    self._upgrade(path, read_only)
                self._connection.execute("PRAGMA synchronous = FULL")  # with less, a power cut can corrupt the file
            except BaseException:
                self._connection.close()
                raise

    def _upgrade(self, path: Path | None, read_only: bool) -> None:
        """Bring the store to the current format. A `read_only` file is left as it is, and a copy in memory is used."""
        if path:
            self._connection.close()
        with self.decoding():
            if path and read_only:
                self._connection = _connect(None, read_only=False)
                _upgraded_copy(path, _state_of(path)).backup(self._connection)
                return
            if path:
                _use_rollback_journal(path)
                self._connection = _connect(path, read_only=False)
            with self.transaction() as connection:
                schema.upgrade(connection, self._place)

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[sqlite3.Connection]:
        """Commit what the block does, or nothing if it raises. A nested transaction is part of the outer one."""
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
        """Turn SQLite's and the system's errors into an `InputError`."""
        try:
            yield
        except UnicodeDecodeError as error:  # SQLite's own message quoted a damaged part of the file
            raise self._damaged(error) from None
        except UnicodeEncodeError as error:  # as for a name that was taken from a file's name in another encoding
            raise InputError(f"{error.object!a} cannot be stored, as it is not valid Unicode. Rename it.") from None
        except (sqlite3.Error, OSError) as error:
            if _shows_damage(error):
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
        except InputError:  # a ValueError too, but it already says what is wrong
            raise
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> InputError:
        said = " ".join(str(error).split())[:200]  # it may quote a whole row
        return InputError(
            f"{self._place} is damaged, or is not a truetune store ({said}). Move it aside, or choose another file."
        )

    def close(self) -> None:
        self._connection.close()


def _shows_damage(error: sqlite3.Error | OSError) -> bool:
    if code := getattr(error, "sqlite_errorcode", None):
        return code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    return isinstance(error, sqlite3.OperationalError)  # Python's own, for a text in a row that is not UTF-8


def _connect(path: Path | None, read_only: bool) -> sqlite3.Connection:
    uri = path.absolute().as_uri() if path else "file::memory:"
    if path and read_only:
        uri += f"?{_reading_mode(path)}"
    return sqlite3.connect(uri, timeout=_PATIENCE_S, uri=True, isolation_level=None)


def _use_rollback_journal(path: Path) -> None:
    """Turn off the write-ahead log of format 1.

    That works only while nobody else has the file open, so close it between tries, to let another upgrader finish.
    """
    deadline = time.monotonic() + _SOLE_USE_S
    while True:
        try:
            with closing(_connect(path, read_only=False)) as connection:
                connection.execute("PRAGMA journal_mode = DELETE")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise
            if time.monotonic() > deadline:
                raise InputError(
                    f"{path} has an older format, and cannot be upgraded while another program has it open. "
                    "Close that program, or choose another file."
                ) from None
        time.sleep(SystemRandom().uniform(0, 0.05))


class _SelfClosingConnection(sqlite3.Connection):
    def __del__(self) -> None:
        self.close()


@functools.lru_cache(maxsize=2)
def _upgraded_copy(path: Path, state: object) -> sqlite3.Connection:
    """Return an older file, upgraded in memory.

    The copy is cached until the file's `state` changes, since a decorated kernel reads its store for each new key.
    """
    copy = _SelfClosingConnection(":memory:", isolation_level=None, check_same_thread=False)
    with closing(_connect(path, read_only=True)) as file:
        file.backup(copy)
    schema.upgrade(copy, str(path))
    return copy


def _state_of(path: Path) -> object:
    """Return a value that changes whenever a store is written."""
    files = [each.stat() for each in (path, Path(f"{path}-wal")) if each.exists()]
    return tuple((each.st_ino, each.st_size, each.st_mtime_ns) for each in files)


def _reading_mode(path: Path) -> str:
    """Return how to read a store without changing what it holds or leaving files beside it."""
    if os.path.exists(f"{path}-wal"):
        return "mode=ro"
    try:
        require_locks(path.parent)
    except InputError:  # SQLite would take another machine's write for a killed one, and undo it
        return "immutable=1"
    except OSError:  # a folder that we may not write, where SQLite could not create an older store's log
        with path.open("rb") as file:
            return "immutable=1" if file.read(20).endswith(_WRITE_AHEAD_LOG) else "mode=ro"
    return "mode=rw"  # lets SQLite undo the half-written transaction of a tuner that was killed

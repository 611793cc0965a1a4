"""Built code on disk, by content. A cache that cannot be read or written is simply empty."""

import hashlib
import json
import os
import uuid
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from truetune.core.backend import Artifact
from truetune.core.errors import InputError
from truetune.core.paths import cache_folder

_DEFAULT_LIMIT_MB = 2048
_SHARDS = 16  # each holds its share of the limit, so that pruning looks at few files
_CHECKSUM = 32  # bytes of SHA-256 at the start of each file
_VERSION = b"5"  # part of each checksum. Raise it when the same key starts to build different code.


class BuildCache:
    def __init__(self) -> None:
        self._folder = cache_folder() / "builds"
        limit = os.environ.get("TRUETUNE_CACHE_MB", str(_DEFAULT_LIMIT_MB))
        if not limit.isdecimal():
            raise InputError(f"TRUETUNE_CACHE_MB must be a whole number of megabytes, not {limit!r}.")
        self._shard_limit = int(limit) * 2**20 // _SHARDS
        self._unpruned: dict[Path, int] = {}

    def _path(self, key: str) -> Path:
        return self._folder / key[0] / key

    def get(self, key: str) -> Artifact | None:
        """Return the artifact under a key from `digest`, or None if it is missing or damaged."""
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        if hashlib.sha256(_VERSION + stored[_CHECKSUM:]).digest() != stored[:_CHECKSUM]:
            return None
        with suppress(OSError):
            os.utime(self._path(key))
        header, _, code = stored[_CHECKSUM:].partition(b"\n")
        return Artifact(code=code, **json.loads(header))

    def put(self, key: str, artifact: Artifact) -> None:
        header = {each.name: getattr(artifact, each.name) for each in fields(artifact) if each.name != "code"}
        body = json.dumps(header).encode() + b"\n" + artifact.code
        path = self._path(key)
        draft = path.with_name(f"draft-{uuid.uuid4().hex}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(_VERSION + body).digest() + body)
            draft.replace(path)
            self._prune(path.parent, len(body))
        except OSError:
            with suppress(OSError):
                draft.unlink()

    def _prune(self, shard: Path, added: int) -> None:
        """Drop the least recently used files, on the first write and whenever a little more has been added."""
        self._unpruned[shard] = self._unpruned.get(shard, self._shard_limit) + added
        if self._unpruned[shard] < self._shard_limit / 64:
            return
        self._unpruned[shard], total = 0, 0
        files = [(file.stat(), file.path) for file in os.scandir(shard)]
        for status, path in sorted(files, key=lambda each: -each[0].st_mtime):
            total += status.st_size
            if total > self._shard_limit:
                Path(path).unlink(missing_ok=True)

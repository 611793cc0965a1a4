"""Writing the file that `export` or `report` was asked for: whole or not at all, and never over a user's own."""

import os
import re
import secrets
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from truetune.core.errors import InputError
from truetune.formats.marks import is_marked

Force = Annotated[bool, Option("--force", help="Replace the file even if truetune did not write it.")]

_OPEN_STREAM = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/self/fd/\d+")


def write_out(text: str, kind: str, output: Path | None, source: Path | None, force: bool) -> None:
    """Write to a file, or to standard output if there is none. `kind` is "report" or a format of `export`.

    `source` is the file that the text was made from, which is never replaced.
    """
    data = text.encode(errors="replace")
    if output is None or str(output) == "-":
        sys.stdout.buffer.write(data)
        sys.stdout.flush()
        return
    if output.is_dir():
        raise InputError(f"{output} is a folder. Name a file in it.")
    if source and output.exists() and output.samefile(source):
        raise InputError(f"{output} is the file being read. Choose another for -o.")
    if output.is_char_device() or output.is_fifo() or _OPEN_STREAM.fullmatch(str(output)):
        with output.open("ab") as stream:
            stream.write(data)
        return
    if output.exists() and not output.is_file():
        raise InputError(f"{output} is neither a plain file nor a pipe. Choose another for -o.")
    try:
        if output.exists() and not force and not _may_replace(output, kind, data):
            what = "a report" if kind == "report" else f"a {kind} export"
            raise InputError(
                f"{output} is not {what} that truetune wrote. Choose another file for -o, or replace it with --force."
            )
        _put(data, Path(os.path.realpath(output)))  # a symbolic link stays one
    except OSError as error:
        raise InputError(f"{output} cannot be written: {error.strerror}. Choose another file.") from None


def _may_replace(path: Path, kind: str, data: bytes) -> bool:
    """Return whether a file is an earlier output of this kind, or holds nothing that `data` lacks."""
    if is_marked(path, kind):
        return True
    return path.stat().st_size <= len(data) and path.read_bytes().strip() in (b"", data.strip())


def _put(data: bytes, target: Path) -> None:
    """Write a draft beside the target, and give it the target's name once all of it is on the disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    replaces = os.path.lexists(target)
    draft = target.with_name(f".truetune-{secrets.token_hex(8)}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if replaces else 0o666), "wb") as file:
            if replaces:
                _copy_access(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_access(old: Path, new: Path) -> None:
    """Give a new file the old one's mode and access list and, as far as this user may, its owner and group."""
    before = old.stat()
    for owner, group in ((-1, before.st_gid), (before.st_uid, -1)):
        with suppress(OSError):
            os.chown(new, owner, group)
    shutil.copystat(old, new)
    if new.stat().st_gid != before.st_gid:  # the rights of one group must not pass to another
        new.chmod(stat.S_IMODE(before.st_mode) & ~stat.S_IRWXG)

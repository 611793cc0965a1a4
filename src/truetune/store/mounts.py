"""Network file systems on which a lock succeeds, but holds only on this machine. Only the mount's options show that."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_MOUNTS = Path("/proc/self/mounts")
_NFS, _SMB = ("nolock", "local_lock=posix", "local_lock=all"), ("nobrl",)
_OPTIONS_FOR_LOCAL_LOCKS = {
    "nfs": _NFS,
    "nfs4": _NFS,
    "cifs": _SMB,
    "smb3": _SMB,
    "lustre": ("localflock",),
    "gfs2": ("localflocks",),
}
# FUSE keeps locks on this machine unless the file system's own program takes them on, which these do not.
_NEVER_SHARE_LOCKS = ("fuse.sshfs", "fuse.s3fs", "fuse.gcsfuse", "fuse.rclone")
_BEEGFS_SETTINGS = "/etc/beegfs/beegfs-client.conf"  # unless the mount names another file


class _Mount(NamedTuple):
    folder: str
    kind: str
    options: list[str]


def why_locks_are_local(folder: Path) -> str | None:
    """Return a clause that says why other machines would not see a lock in this folder, or None."""
    mount = _mount_of(os.path.realpath(folder))
    if mount is None:
        return None
    if found := [each for each in _OPTIONS_FOR_LOCAL_LOCKS.get(mount.kind, ()) if each in mount.options]:
        return f"{mount.folder} is {mount.kind}, mounted with {found[0]}"
    if mount.kind in _NEVER_SHARE_LOCKS:
        return f"{mount.folder} is {mount.kind}"
    if mount.kind == "beegfs" and not _beegfs_shares_locks(mount.options):
        return f"{mount.folder} is beegfs, without tuneUseGlobalFileLocks"
    return None


def _mount_of(folder: str) -> _Mount | None:
    """Return the last mount at or above a folder, since a later mount hides the earlier ones below it."""
    try:
        lines = os.fsdecode(_MOUNTS.read_bytes()).split("\n")
    except OSError:  # not Linux
        return None
    holders = []
    for _, place, kind, options, *_ in (line.split(" ") for line in lines if line.count(" ") >= 3):
        place = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), place)  # a space is \040
        if f"{folder}/".startswith(f"{place.rstrip('/')}/"):
            holders.append(_Mount(place, kind, options.split(",")))
    # The root may be listed after mounts that were moved into it.
    return next((each for each in reversed(holders) if each.folder != "/"), holders[-1] if holders else None)


def _beegfs_shares_locks(options: list[str]) -> bool:
    """If its settings cannot be read, as in a container, assume that it does."""
    files = [each.removeprefix("cfgFile=") for each in options if each.startswith("cfgFile=")]
    with suppress(OSError):
        settings = Path(files[0] if files else _BEEGFS_SETTINGS).read_text(errors="replace")
        return bool(re.search(r"(?im)^\s*tuneUseGlobalFileLocks\s*=\s*(true|yes|y|on|1)\b", settings))
    return True

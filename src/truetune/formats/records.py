"""Any file of results, as records."""

import re
from pathlib import Path

from truetune.formats.files import holds_json, read_json, reading
from truetune.formats.foreign import CUT_OFF
from truetune.formats.kernel_tuner import read_cache
from truetune.formats.t4 import read_t4
from truetune.model.errors import InputError
from truetune.model.record import Record
from truetune.store import Store


def read_records(path: Path) -> list[Record]:
    """Return the jobs in a file, the most recently tuned first. Its content tells its kind, and is never changed."""
    if holds_json(path):
        with reading(path):
            return _from_json(path)
    with Store(path, read_only=True) as store:
        return [job.record() for job in store.jobs()]


def _from_json(path: Path) -> list[Record]:
    document, cut = read_json(path, growing=("cache", "results"))
    if "cache" not in document and "results" not in document:
        if "ConfigurationSpace" in document:
            raise InputError("it is a T1 job, which holds no results. Run it with truetune tune.")
        raise InputError("it has neither the `results` of a T4 file nor the `cache` of Kernel Tuner. Check the path.")
    name, _, device = re.sub(r"(\.(t4|cache|json|gz))+$", "", path.name, flags=re.IGNORECASE).partition("-")
    read = read_cache if "cache" in document else read_t4
    return read(document, name or "kernel", device or "recorded", [CUT_OFF] if cut else [])

"""What a benchmark's processes hold on the host and on the GPU."""

import os
import re
import resource
import threading
from contextlib import contextmanager, suppress
from pathlib import Path


def descendants():
    """Return the folder in /proc of each process below this one."""
    parents = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just ended
            parents[int(process.name)] = int((process / "stat").read_text().rpartition(")")[2].split()[1])
    family = [os.getpid()]
    for each in family:
        family += [child for child, parent in parents.items() if parent == each]
    return [Path(f"/proc/{each}") for each in family[1:]]


def resident_bytes():
    """Return the sum over this process's descendants. A page that forks share counts once for each."""
    pages = 0
    for process in descendants():
        with suppress(OSError):
            pages += int((process / "statm").read_text().split()[1])
    return pages * resource.getpagesize()


def available_bytes():
    return int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1]) * 1024


@contextmanager
def peaks_of(readings, period_s):
    """Give a dictionary that ends up with the most that each named function returned during the block."""
    peaks, done = dict.fromkeys(readings, 0), threading.Event()

    def watch():
        while not done.wait(period_s):
            peaks.update({name: max(peaks[name], read()) for name, read in readings.items()})

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


def peaks_on_the_host():
    """In bytes: `resident` in this process's descendants, and `taken` from the whole machine."""
    before = available_bytes()
    return peaks_of({"resident": resident_bytes, "taken": lambda: before - available_bytes()}, 0.1)


def peaks_on_the_gpu():
    """In bytes: `taken` from the first GPU."""
    import pynvml

    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    before = pynvml.nvmlDeviceGetMemoryInfo(gpu).used
    return peaks_of({"taken": lambda: pynvml.nvmlDeviceGetMemoryInfo(gpu).used - before}, 0.005)

"""Files for the tests of many candidates, `--watch` and `mcp`. Their times are scripted."""

import os
from pathlib import Path

from jobs import written

START = "import os, time\nimport numpy as np\nfrom scripted import spend\n"
OLD = """
def arguments(seed):
    os.close(os.open(f"made{os.getpid()}_{time.time_ns()}", os.O_CREAT | os.O_WRONLY))
    return {"x": np.random.default_rng(seed).standard_normal(64, np.float32)}
def f(x):
    spend(400)
    return np.sin(x)
"""


ON_GPU = """
import torch
def arguments(seed):
    return {"x": torch.randn(2**22, device="cuda")}
def f(x):
    return x * 2
"""


def old(folder, text=OLD):
    return written(folder / "old.py", START + text)


def candidate(path, micros=400, returns="np.sin(x)", first="pass", top=""):
    return written(path, f"{START}{top}\ndef f(x):\n    {first}\n    spend({micros})\n    return {returns}\n")


def cases_made(folder):
    return len(list(folder.glob("made*")))


def environment():
    """Return the variables with which a command finds `scripted`."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))
    return os.environ | {"PYTHONPATH": paths}

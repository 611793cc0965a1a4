"""A small problem in each project's form: y = x * scale + bias, with the rows' sums."""

import json

REFERENCE = "import torch\n\ndef run(x, bias, scale):\n    y = x * scale + bias\n    return y, y.sum(-1)\n"
DEFINITION = {
    "name": "affine",
    "op_type": "elementwise",
    "axes": {
        "rows": {"type": "var"},
        "half": {"type": "const", "value": 100},
        "width": {"type": "expr", "expression": "2 * half"},
    },
    "constraints": ["rows <= 4 * width", "x.shape[0] == rows"],
    "inputs": {
        "x": {"shape": ["rows", "width"], "dtype": "float32"},
        "bias": {"shape": ["width"], "dtype": "float32", "description": "added to each row"},
        "scale": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["rows", "width"], "dtype": "float32"}, "sums": {"shape": ["rows"], "dtype": "float32"}},
    "reference": REFERENCE,
}
TASK = """
files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "checks.py", "source": "../common.py"}
  - {"name": "reference.py", "source": "reference.py"}
lang: "py"
description: |
  Running sums.
tests:
  - {"size": 37, "seed": 5}
benchmarks:
  - {"size": 256, "seed": 7}
test_timeout: 180
"""
TASK_REFERENCE = """
import torch
from checks import close

def generate_input(size, seed):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(size, device=device, generator=torch.Generator(device).manual_seed(seed))
    return x, torch.empty_like(x)

def ref_kernel(data):
    return data[0].double().cumsum(0)

def check_implementation(data, output):
    return close(output, ref_kernel(data))
"""
TASK_COMMON = "def close(got, want):\n    return bool(((got - want).abs() <= 1e-3).all()), 'off by over 1e-3'\n"


def workload(rows=3, **more):
    inputs = {"x": {"type": "random"}, "scale": {"type": "scalar", "value": 0.5}}
    return {"uuid": f"rows-{rows}", "axes": {"rows": rows}, "inputs": inputs} | more


def in_a_trace(workload):
    return {"definition": "affine", "solution": None, "workload": workload, "evaluation": None}


def solution(sources, entry="kernel.py::run", **spec):
    language = {} if "language" in spec else {"languages": ["pytorch"]}
    return {
        "name": "mine",
        "definition": "affine",
        "author": "me",
        "spec": language | {"target_hardware": ["LOCAL"], "entry_point": entry} | spec,
        "sources": [{"path": path, "content": content} for path, content in sources.items()],
    }


def write_json(path, *documents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(each) + "\n" for each in documents))
    return path


def write_task(folder, text=TASK):
    (folder / "sums").mkdir(exist_ok=True)
    (folder / "common.py").write_text(TASK_COMMON)
    (folder / "sums/reference.py").write_text(TASK_REFERENCE)
    (path := folder / "sums/task.yml").write_text(text)
    return path

"""The import rules of docs/architecture.md."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import truetune

ROOT = Path(truetune.__file__).parent
LOW = {"model", "stats", "resources", "verify", "cache", "gpu"}
MAY_IMPORT = {
    "model": set(),
    **{name: {"model"} for name in ("stats", "search", "resources", "verify", "cache", "workers", "store")},
    "gpu": {"model", "stats", "cache"},
    "backends": LOW,
    "tuner": LOW | {"search", "workers", "store"},
    "formats": {"model", "stats", "store"},
    "report": {"model", "stats", "store"},
}
FRONT_ENDS = {"cli", "demo", "integrations"}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("truetune."))


def test_every_package_has_a_rule():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == MAY_IMPORT.keys() | FRONT_ENDS


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_what_it_may(package):
    used = {(name, path.name) for path in (ROOT / package).rglob("*.py") for name in imported_packages(path)}

    assert {pair for pair in used if pair[0] not in MAY_IMPORT[package] | {package}} == set()


def test_importing_truetune_loads_no_heavy_library():
    heavy = {"torch", "triton", "cuda", "ray", "matplotlib", "scipy", "pandas"}
    code = "import sys, truetune as tt, truetune.cli; tt.tune, tt.Job, tt.CKernel, tt.CudaKernel; print(*sys.modules)"

    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()

    assert "truetune.tuner.loop" in loaded
    assert heavy.isdisjoint(loaded)

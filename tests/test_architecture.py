"""The import rules of docs/architecture.md."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import truetune

ROOT = Path(truetune.__file__).parent
BASE = {"core", "keys"}
BELOW_BACKENDS = BASE | {"space", "stats", "resources", "verify", "toolchain", "workers", "cases", "devices", "measure"}
MAY_IMPORT = {
    "core": set(),
    **dict.fromkeys(("keys", "space", "stats", "resources", "verify", "workers", "store"), BASE),
    "toolchain": BASE | {"workers"},
    "search": BASE | {"space"},
    "devices": BASE | {"stats", "toolchain", "verify", "workers"},
    "cases": BASE | {"space", "verify", "devices", "workers"},
    "measure": BASE | {"stats", "verify"},
    "capture": BELOW_BACKENDS,
    "backends": BELOW_BACKENDS | {"capture"},
    "engine": BELOW_BACKENDS - {"devices"} | {"search", "store", "ship"},
    "formats": BASE | {"space", "stats", "store"},
    "ship": BASE | {"space", "stats", "formats"},
    "report": BASE | {"space", "stats", "store"},
}
FRONT_ENDS = {"cli", "demo", "integrations"}


MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports(path):
    """Yield the full name of everything that a file imports, also inside functions and for type checking."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def imported_packages(path):
    return (name.split(".")[1] for name in imports(path) if name.startswith("truetune."))


def test_every_package_has_a_rule():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == MAY_IMPORT.keys() | FRONT_ENDS


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_what_it_may(package):
    used = {(name, path.name) for path in (ROOT / package).rglob("*.py") for name in imported_packages(path)}

    assert {pair for pair in used if pair[0] not in MAY_IMPORT[package] | {package}} == set()


def test_no_files_import_each_other_in_a_circle():
    def module_of(name):
        return name if name in MODULES else name.rpartition(".")[0]

    graph = {
        name: {module_of(each) for each in imports(path)} & MODULES.keys() - {name} for name, path in MODULES.items()
    }

    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_product_uses_no_testing_library():
    assert [name for name, path in MODULES.items() if any(each.startswith("unittest") for each in imports(path))] == []


def test_importing_truetune_loads_no_heavy_library():
    heavy = {"torch", "triton", "cuda", "ray", "matplotlib", "scipy", "pandas"}
    code = "import sys, truetune as tt, truetune.cli; tt.tune, tt.Job, tt.CKernel, tt.CudaKernel; print(*sys.modules)"

    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()

    assert "truetune.engine.run" in loaded
    assert heavy.isdisjoint(loaded)

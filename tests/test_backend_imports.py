"""No backend imports another. What several share lies beside their folders, or in a lower package."""

from test_architecture import ROOT, imports

BACKENDS = ROOT / "backends"
KINDS = {path.parent.name for path in BACKENDS.glob("*/__init__.py")}


def test_no_backend_is_imported_by_another_or_by_what_they_share():
    crossing = [
        f"{path.relative_to(BACKENDS)} imports {name}"
        for path in BACKENDS.rglob("*.py")
        for name in imports(path)
        if name.startswith("truetune.backends.") and name.split(".")[2] in KINDS - {path.relative_to(BACKENDS).parts[0]}
    ]

    assert {"c", "cuda", "triton"} <= KINDS
    assert crossing == []

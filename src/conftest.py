from pathlib import Path


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """Import only the modules that have doctests. Others may need an extra that is not installed, such as Ray."""
    return (collection_path.suffix == ".py" and b">>>" not in collection_path.read_bytes()) or None

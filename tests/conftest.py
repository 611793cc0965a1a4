import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of recorded spaces and reference tables that lies beside the checkout."""
    path = Path(os.environ.get("TRUETUNE_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not path.is_dir():
        pytest.skip(f"needs the data folder {path}")
    return path

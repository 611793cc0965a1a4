"""The fused example's prediction is the compiler's figure. TRUETUNE_FUZZ=72 checks every variant."""

import os
import random
import re
import runpy
from pathlib import Path

import numpy as np
import nvidia_tools
import pytest

import truetune
from truetune.resources import limits

FOLDER = Path(__file__).parents[2] / "examples" / "fused"


@pytest.fixture(scope="module")
def example():
    """The job file's space and functions. The job itself is left unbuilt, as it needs a GPU to run."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("Job", "CudaKernel", "Out"):
            patch.setattr(truetune, name, lambda *_, **__: None, raising=False)
        yield runpy.run_path(str(FOLDER / "job.py"))


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.long
def test_predicted_shared_memory_is_the_compilers_and_decides_the_build(example, fits):
    predicted = {config: example["needs"](**config)["static_shared_bytes"] for config in example["space"]}
    most_bytes = limits("9.0").static_shared_bytes_per_block
    configs = [config for config, size in predicted.items() if (size <= most_bytes) == fits]
    random.Random(0).shuffle(configs)

    assert len(configs) > len(predicted) / 3
    for config in configs[: int(os.environ.get("TRUETUNE_FUZZ", "1"))]:
        macros = [f"-D{name}={value}" for name, value in config.items()]
        process = nvidia_tools.assemble(nvidia_tools.to_ptx((FOLDER / "fused.cu").read_text(), *macros))
        size = re.search(r"(\d+) bytes smem" if fits else r"too much shared data \((0x\w+)", process.stderr)
        assert (process.returncode == 0, int(size[1], 0)) == (fits, predicted[config])


def test_the_reference_has_one_right_answer(example):
    arguments = example["arguments"](3)

    expected = example["reference"](arguments["keys"], arguments["weights"])

    assert (np.diff(np.take_along_axis(arguments["keys"], expected["order"], 1).astype(np.int64)) > 0).all()
    assert (expected["totals"][:, -1] == arguments["weights"].sum(1)).all()
    assert (expected["top"][:, 0] == expected["totals"].max(1)).all()

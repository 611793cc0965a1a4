"""`TRUETUNE_PICKS` names the file of picks that the decorator uses with tuning off."""

import pytest
import triton_kernels as kernels
from stores import add_job, run
from triton_kernels import blocks_of, configs, rand, torch

import truetune as tt
from truetune.formats.records import read_records

N = 1024


def block_used(**options):
    kernel, x = tt.autotune(configs("BLOCK", 128, 256, 512), ["n"], **options)(kernels.add), rand(N)
    kernel[blocks_of(N)](torch.empty_like(x), x, x, N)
    return kernel.best_config.kwargs["BLOCK"]


@pytest.fixture
def picks_of(tmp_path, monkeypatch):
    """Give a function that exports a file in which a block size wins. Tuning is off, and the store is empty."""
    monkeypatch.delenv("TRUETUNE_PICKS", raising=False)
    block_used(db=tmp_path / "tuned.db")
    ((info, trials),) = [(each.info, each.trials) for each in read_records(tmp_path / "tuned.db")]
    monkeypatch.setenv("TRUETUNE_TUNE", "0")
    monkeypatch.setenv("TRUETUNE_DB", str(tmp_path / "empty.db"))

    def picks_of(block):
        rows = [(each.config, [1.0 if each.config["BLOCK"] == block else 2.0]) for each in trials]
        db = add_job(tmp_path / f"{block}.db", rows, info.workloads.values(), info.name, info.device)
        run("export", db, "-o", db.with_suffix(".json"))
        return str(db.with_suffix(".json"))

    return picks_of


@pytest.mark.filterwarnings("ignore:.*tuning is off")
def test_the_variable_names_the_picks_and_the_argument_overrules_it(picks_of, monkeypatch):
    without = block_used()
    monkeypatch.setenv("TRUETUNE_PICKS", picks_of(512))

    assert [without, block_used(), block_used(picks=picks_of(256))] == [128, 512, 256]


def test_a_missing_file_is_refused_by_name(picks_of, tmp_path, monkeypatch):
    monkeypatch.setenv("TRUETUNE_PICKS", str(tmp_path / "missing.json"))

    with pytest.raises(tt.InputError, match=r"missing\.json"):
        block_used()

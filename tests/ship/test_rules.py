import runpy
import subprocess

import pytest

import truetune as tt
from truetune.backends.replay import Replay
from truetune.core.config import Config
from truetune.ship.dispatch import dispatch
from truetune.ship.header import write_header
from truetune.ship.module import write_module
from truetune.ship.shipment import shipments
from truetune.store import Store

TILES, SIZES = [2, 3, 16, 64], [192, 768]


def shipped(tmp_path, rule, each=True):
    """Larger tiles are faster."""
    kernel = Replay("k", "d", {Config(T=tile): 1e-3 / tile for tile in TILES})
    job = tt.Job(kernel, tt.Space({"T": TILES}, rule), workloads={"n": SIZES}, each=each)
    tt.tune(job, db=tmp_path / "db")
    with Store(tmp_path / "db") as store:
        return [dispatch(shipment) for shipment in shipments([job.record() for job in store.jobs()], 0.02)]


def in_python(tmp_path, jobs, sizes):
    (tmp_path / "picks.py").write_text(write_module(jobs))
    pick = runpy.run_path(tmp_path / "picks.py")["pick"]

    def tile(n):
        try:
            return pick(n)["T"]
        except ValueError:
            return 0

    return [tile(n) for n in sizes]


def in_c(tmp_path, jobs, sizes):
    main = f"""#include <stdio.h>
    int main(void) {{
        for (int n = {sizes.start}; n < {sizes.stop}; n++) printf("%lld ", k_pick(n) < 0 ? 0 : k_T[k_pick(n)]);
    }}"""
    (tmp_path / "main.c").write_text(write_header(jobs) + main)
    subprocess.run(["cc", "-Wall", "-Werror", "-std=c99", "main.c", "-o", "main"], cwd=tmp_path, check=True)
    return [int(each) for each in subprocess.check_output([tmp_path / "main"]).split()]


@pytest.mark.parametrize("each", [True, False])
@pytest.mark.parametrize(
    "rule",
    [
        "n % T == 0",
        "T * 3 <= n",
        "(n - 960) // T % 2 <= 1 and (n - 960) % T < 2",
        "not (T > 3 and n in (200, 201)) and min(n / T, 5) >= 3",
        "(n % T or T) * 2 >= T and (n > 1 and n % 7 and T or 1) <= 64",
    ],
)
def test_exports_give_the_fastest_config_that_keeps_the_rules_or_refuse(tmp_path, rule, each):
    jobs, sizes = shipped(tmp_path, rule, each), range(1, 1000)
    allowed = [[tile for tile in TILES if eval(rule, {"n": n, "T": tile})] for n in sizes]

    found = in_python(tmp_path, jobs, sizes)

    assert found == in_c(tmp_path, jobs, sizes)
    assert all(tile in (tiles or [0]) for tile, tiles in zip(found, allowed, strict=True))
    assert found[319] == 64


@pytest.mark.parametrize("each", [True, False])
def test_a_rule_that_is_a_function_of_a_size_is_refused_with_its_place(tmp_path, each):
    with pytest.raises(tt.InputError, match=r"test_rules.py, line \d+\) is a function of a size.* Write it as text"):
        shipped(tmp_path, lambda T, n: T != 3 and n % T == 0, each)


def test_a_rule_that_c_cannot_test_is_named(tmp_path):
    jobs = shipped(tmp_path, "sum(n % each for each in (T,)) == 0")

    assert in_python(tmp_path, jobs, [194, 320]) == [2, 64]
    with pytest.raises(tt.InputError, match="needs sum"):
        write_header(jobs)

"""A report of many jobs lists them all, and draws only a few."""

import re

import pytest
from stores import HOSTILE, add_job, run

pytest.importorskip("matplotlib")


def test_every_job_has_a_row_and_failures_and_each_kernels_best_get_charts(tmp_path):
    db = tmp_path / "t.db"
    add_job(db, [({"T": 1}, "wrong"), ({"T": 2}, [1.0])], [{"n": 0}])
    add_job(db, [({"T": 1}, [1.1]), ({"T": HOSTILE}, [1.0])], [{"n": 1}], name=HOSTILE)
    for n in range(2, 22):
        add_job(db, [({"T": 1}, [float(n)]), ({"T": 2}, [1.0])], [{"n": n}])

    overview, *articles = run("report", db, "-o", "-").stdout.split("<article")

    assert sorted(map(int, re.findall(r"on GPU, n=(\d+)", overview))) == list(range(22))
    assert [int(re.search(r"n=(\d+)</h1>", each)[1]) for each in articles] == [21, 20, 1, 0]
    assert re.findall(r'href="#(.*?)"', overview) == [re.match(r' id="(.*?)"', each)[1] for each in articles]
    assert "21 faster, 1 default_failed" in overview
    assert "<img" not in overview

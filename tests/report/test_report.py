"""The HTML report, the warning at the edge of a range, and a result in a notebook."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import replace
from html import unescape

import pytest
from jobs import KERNELS, doubling_job
from stores import HOSTILE, add_job, run

import truetune as tt
from truetune.core.backend import Device
from truetune.core.result import WorkloadPick
from truetune.core.timer import Launch
from truetune.engine.explain import kernels_of
from truetune.formats.records import read_records
from truetune.stats.insight import importance
from truetune.stats.summary import summarize

pytest.importorskip("matplotlib")

USAGE = {"registers": 32, "spill_bytes": 0, "occupancy_percent": 50}
GRID = [({"A": a, "B": b, "C": c}, [1 / (a + b / 4)] * 2) for a in (1, 2, 4) for b in (1, 2) for c in (0, 1)]

# Runs in the browser, around the report, and writes down what was laid out.
PROBE = """<iframe src="r.html" width="1200" height="800" onload="
const page = this.contentDocument, all = name => [...page.querySelectorAll(name)];
document.body.textContent = [
  all('section > svg').filter(each => each.getBoundingClientRect().width > 400).length,
  all('script, img, [onerror]').length,
  this.contentWindow.performance.getEntriesByType('resource').filter(each => !/^data:/.test(each.name)).length,
  page.querySelector('.verdict').getBoundingClientRect().top < 100,
  page.documentElement.scrollWidth <= 1200,
  page.querySelector('h1').textContent,
].join('|')"></iframe>"""


def report(db):
    done = run("report", db, "-o", db.parent / "r.html")
    assert done.exit_code == 0, done.output
    return (db.parent / "r.html").read_text()


def result_of(tmp_path, rows, **job):
    return summarize(read_records(add_job(tmp_path / "t.db", rows, **job))[0])


def test_a_browser_draws_every_chart_fetches_nothing_and_shows_names_as_text(tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium")
    rows = [({"A": each["A"], HOSTILE: f"{each['B']}{HOSTILE}", "C": each["C"]}, times) for each, times in GRID]
    rows.append((rows[0][0] | {"A": 3}, "wrong"))
    report(add_job(tmp_path / "t.db", rows, [{"n": HOSTILE}, {"n": 2}], name=HOSTILE, usage=USAGE))
    (tmp_path / "probe.html").write_text(f'<meta charset="utf-8"><body>{PROBE}')
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--allow-file-access-from-files"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]

    done = subprocess.run(
        [browser, *flags, "--dump-dom", (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=120
    )

    seen = unescape(re.search("<body>(.*)</body>", done.stdout, re.DOTALL)[1])
    assert seen == f"7|0|0|true|true|{HOSTILE} on GPU"


def test_the_verdict_comes_first_and_the_edge_warning_is_in_it(tmp_path):
    page = report(add_job(tmp_path / "t.db", GRID, [{"n": 1}, {"n": 2}], usage=USAGE))

    first = page[: page.index("<svg")]
    assert "faster: 3.600x the default" in first
    assert "A=4 is the largest" in first
    assert "<h2>A and B</h2>" in page
    assert all(f">{name.replace('_', ' ')}<" in page for name in USAGE)


def test_a_real_store_is_reported_even_with_one_config_or_no_pick(tmp_path):
    for name, modes in (("broken", [7, 8]), ("alone", [0])):
        job = doubling_job(tt.CKernel(KERNELS / "faults.c", "twice"), {"MODE": modes}, name=name)
        tt.tune(job, db=tmp_path / "t.db")

    alone, broken = report(tmp_path / "t.db").split("<article")[1:]

    assert "keep_default" in alone
    assert "no config passed" in broken
    assert "<td>unwritten</td><td>1</td><td>MODE=7</td>" in broken


def test_a_tuning_that_was_cut_short_is_not_said_to_have_failed(tmp_path):
    page = report(add_job(tmp_path / "t.db", GRID, [{"n": 1}, {"n": 2}], finished=False))

    assert "cut short" in page
    assert "no config passed" not in page


def test_importance_follows_each_parameters_effect(tmp_path):
    shares = importance(result_of(tmp_path, GRID, workloads=[{"n": 1}, {"n": 2}]).trials)

    assert (list(shares), shares["C"]) == (["A", "B", "C"], 0)
    assert shares["A"] > 0.95


@pytest.mark.parametrize(
    ("times", "said"),
    [
        ({8: 3.0, 16: 2.0, 32: 1.0}, "T=32 is the largest"),
        ({32: 3.0, 16: 2.0, 8: 1.0}, "T=8 is the smallest"),
        ({8: 3.0, 16: 1.0, 32: 2.0}, None),
        ({4: 3.0, 2: 2.0, 1: 1.0}, None),
        ({0: 2.0, 1: 1.0}, None),
        ({"a": 3.0, "b": 2.0, "c": 1.0}, None),
    ],
)
def test_only_a_range_that_could_be_widened_is_warned_of(tmp_path, times, said):
    result = result_of(tmp_path, [({"T": value}, [time]) for value, time in times.items()])

    assert [said in warning for warning in result.warnings] == ([True] if said else [])


def test_a_result_shows_as_a_table_of_text_in_a_notebook(tmp_path):
    shown = result_of(tmp_path, [({"T": "a"}, [2.0]), ({"T": HOSTILE}, [1.0])], name=HOSTILE)._repr_html_()

    assert "verdict: faster, 2.000x" in shown
    assert "<img" not in shown
    assert f"<td>T={HOSTILE}</td><td>2.000</td><td>1 s</td>" in unescape(shown)


def test_a_result_converts_to_a_data_frame(tmp_path):
    pytest.importorskip("pandas")
    rows = [({"T": 1, "score": 7}, [2.0]), ({"T": 2, "score": 7}, [1.0]), ({"T": 3, "score": 7}, "wrong")]

    frame = result_of(tmp_path, rows, workloads=[{"n": 5}], usage=USAGE).to_frame()

    assert list(frame["status"]) == ["ok", "ok", "wrong"]
    best = frame.loc[frame["score"].idxmax()]
    assert list(best[["T", "parameter score", "seconds n=5", "registers"]]) == [2, 7, 1.0, 32]


def test_cccls_database_is_reported_and_exported_with_base_as_the_fallback(tmp_path):
    with closing(sqlite3.connect(db := tmp_path / "cccl.db")) as sql, sql:
        sql.execute("CREATE TABLE subbenches AS SELECT 'sum' AS algorithm, 'base' AS bench")
        sql.execute('CREATE TABLE "sum.base" (ctk, cccl, gpu, variant, center, "Elements{io}")')
        times = {"base": 4.0, "ipt_2.tpb_64": 2.0, "ipt_4.tpb_128": 8.0}
        sql.executemany("""INSERT INTO "sum.base" VALUES ('13', 'r', 'H100', ?, ?, '16')""", times.items())

    assert "unconfirmed: 2.000x the baseline" in report(db)
    assert json.loads(run("export", db).stdout)["jobs"][0]["picks"][0]["config"] == {"ipt": 2, "tpb": 64}
    assert "sum_ipt[] = {0 /* not set */, 2};" in run("export", db, "--format", "header").stdout


def test_an_explanation_is_drawn_as_a_roofline_and_a_timeline(tmp_path):
    from truetune.report.page import page

    record = read_records(add_job(tmp_path / "t.db", GRID, [{"n": 1}, {"n": 2}]))[0]
    hopper, label = Device("H200", "9.0"), next(iter(record.info.weights))

    def kernels(*launches):
        return kernels_of([Launch(*each, (512, 1, 1), (256, 1, 1), 128, 49152, 0) for each in launches], label, hopper)

    sides = {
        "pick": kernels((HOSTILE, 0, 250_000)),
        "baseline": kernels(("product", 0, 300_000), ("softmax", 330_000, 500_000), ("product", 510_000, 800_000)),
    }
    limits = {"bound": "compute", "share": 0.69, "baseline_share": 0.21, "time": 2.5e-4, "baseline_time": 8e-4}
    limits |= {"bytes": 10**8, "partly_read": [], "bandwidth": 4.3e12, "operations": 1.37e11, "rate": 8e14}
    limits |= {"arithmetic": "bfloat16", "multiprocessors": 132}

    html = page([replace(record, pick=replace(record.pick, kernels=sides, roofline={label: limits}))])

    (tmp_path / "r.html").write_text(html)
    assert "operations for each byte" in html and "default: softmax" in html and HOSTILE not in html
    assert "At 69% of the bfloat16 rate, at most 1.4 times is left" in html and "<td>40 µs</td>" in html


def test_picks_for_workloads_with_different_axes_are_drawn():
    from truetune.report import charts

    picks = [WorkloadPick(each, None, "faster", time=1e-3) for each in ({"n": 1, "k": 2}, {"n": 2})]

    assert "k=2" in charts.sizes(picks)

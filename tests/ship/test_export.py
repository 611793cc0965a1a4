"""Exports compile, import and load, and pick the fewest configs."""

import csv
import importlib.util
import io
import itertools
import json
import runpy
import shutil
import subprocess
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import KERNELS, doubling_job, first_is_default, waiting_job, written
from stores import HOSTILE, add_job, run

import truetune as tt
from truetune.core.trial import Status
from truetune.formats.records import read_records
from truetune.integrations.programs.picks import withdraw
from truetune.ship.cover import fewest
from truetune.ship.picks import read_picks
from truetune.store import Store

SIZES = [{"n": 100}, {"n": 10_000}, {"n": 1_000_000}]
ROWS = [
    ({"TILE": 1}, [2.0, 2.0, 2.0]),
    ({"TILE": 2}, [1.0, 1.015, 1.9]),
    ({"TILE": 4}, [1.5, 1.0, 1.5]),
    ({"TILE": 8}, [1.9, 1.9, 1.0]),
    ({"TILE": 16}, "wrong"),
]
COMPILERS = [["cc", "-xc", "-std=c99"], ["c++", "-xc++", "-std=c++14"]]


def exported(db, name, *flags):
    done = run("export", db, "-o", db.parent / name, *flags)
    assert done.exit_code == 0, done.output
    return db.parent / name


def module(db, *flags):
    return runpy.run_path(exported(db, "picks.py", *flags))


def output_of(db, compiler, body, before=""):
    exported(db, "picks.h")
    includes = '#include <stdio.h>\n#include "picks.h"\n#include "picks.h"'
    source = written(db.parent / "main.c", f"{before}\n{includes}\nint main(void) {{ {body} return 0; }}\n")
    subprocess.run(
        [*compiler, "-Wall", "-Wextra", "-pedantic", "-Werror", source, "-o", db.parent / "main"], check=True
    )
    return subprocess.run([db.parent / "main"], capture_output=True, check=True).stdout.decode()


@pytest.fixture
def db(tmp_path):
    add_job(tmp_path / "t.db", [ROWS[0], ({"TILE": 4}, [1.0] * 3)], SIZES, device="A100", arch="8.0")
    return add_job(tmp_path / "t.db", ROWS, SIZES, device="H100", arch="9.0")


CALLS = {(90, 1): 2, (90, 10_000): 2, (90, 100_000): 2, (90, 100_001): 8, (90, 2**40): 8, (80, 100): 4, (75, 100): 1}


def test_the_module_dispatches_on_size_and_architecture_and_falls_back_to_the_default(db):
    pick = module(db)["pick"]

    assert {call: pick(*call)["TILE"] for call in CALLS} == CALLS
    assert "import" not in (db.parent / "picks.py").read_text()


@pytest.mark.parametrize("compiler", COMPILERS, ids=["c", "c++"])
def test_the_header_dispatches_alike_and_gives_a_config_as_macros(db, compiler):
    body = "".join(f'printf("%lld ", k_TILE[k_pick({arch}, {n})]);' for arch, n in CALLS)
    body += 'printf("%d %d", TILE, K_CONFIGS);'
    body += 'static_assert(k_TILE[k_pick(90, 1)] == 2, "");' * (compiler[0] == "c++")

    printed = output_of(db, compiler, body, before="#define K_CONFIG 2")

    assert list(map(int, printed.split())) == [*CALLS.values(), 8, 4]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_header_gives_template_arguments_to_a_cuda_kernel(db):
    exported(db, "picks.h")
    kernel = "template <int N> __global__ void f(int *y) { *y = N; }\ntemplate __global__ void f<k_TILE[2]>(int *);"
    source = written(db.parent / "main.cu", f'#include "picks.h"\n{kernel}\n')

    subprocess.run(["nvcc", "-ptx", source, "-o", db.parent / "main.ptx"], check=True)

    assert "fILi8E" in (db.parent / "main.ptx").read_text()


@pytest.mark.parametrize(("within", "tiles"), [(0, [2, 4, 8]), (0.02, [2, 2, 8]), (0.6, [4, 4, 4])])
def test_a_wider_share_ships_fewer_configs(db, within, tiles):
    picks = read_picks(exported(db, "picks.json", "--within", within, "--device", "h100"))

    assert [(each.workload, each.config["TILE"]) for each in picks] == list(zip(SIZES, tiles, strict=True))
    assert {(each.name, each.device, each.arch) for each in picks} == {("k", "H100", "9.0")}


@given(st.lists(st.dictionaries(st.integers(0, 6), st.floats(0, 1), min_size=1, max_size=3), min_size=1, max_size=9))
def test_no_smaller_set_of_configs_serves_every_workload(choices):
    chosen = fewest(choices)

    assert all(config in each for config, each in zip(chosen, choices, strict=True))
    for fewer in itertools.combinations(range(7), len(set(chosen)) - 1):
        assert not all(each.keys() & set(fewer) for each in choices)


def test_the_widest_config_is_passed_over_where_two_others_suffice():
    served = {"wide": {0, 1, 3, 4}, "left": {0, 1, 2}, "right": {3, 4, 5}}

    chosen = fewest([{name: 0.0 for name, each in served.items() if workload in each} for workload in range(6)])

    assert set(chosen) == {"left", "right"}


def test_jobs_of_one_name_merge_and_a_later_tuning_replaces_an_earlier(tmp_path):
    db = tmp_path / "t.db"
    for n, dtype, best in [
        (64, "torch.float16", 32),
        (64, "torch.float16", 2),
        (4096, "torch.float16", 4),
        (64, "f", 8),
    ]:
        rows = [({"B": 1, "maxnreg": None}, [2.0]), ({"B": best, "maxnreg": None}, [1.0])]
        add_job(db, rows, [{"n": n, "x.dtype": dtype}])

    pick = module(db)["k_pick"]
    body = 'printf("%lld %lld", k_B[k_pick(5000, "torch.float16")], k_B[k_pick(64, "torch.float1")]);'

    assert [pick(n, "torch.float16")["B"] for n in (64, 4096)] == [2, 4]
    assert (pick(n=4096, x_dtype="f"), pick(64, "other")["B"]) == ({"B": 8, "maxnreg": None}, 1)
    assert output_of(db, COMPILERS[0], body) == "4 1"
    assert sorted(each.config["B"] for each in read_picks(exported(db, "p.json"))) == [2, 4, 8]


def test_a_suites_axes_dispatch_as_sizes_even_where_its_benchmarks_differ_in_them(tmp_path):
    workloads = [{"bench": "a", "N{io}[pow2]": "10"}, {"bench": "a", "N{io}[pow2]": "20"}, {"bench": "b", "Mode": "x"}]

    pick = module(add_job(tmp_path / "t.db", ROWS, workloads), "--within", 0)["pick"]

    assert [pick("a", N=n, Mode=None)["TILE"] for n in (2**14, 2**16)] == [2, 4]
    assert [pick("b", 0, mode)["TILE"] for mode in "xy"] == [8, 1]


def test_a_default_that_failed_is_not_the_fallback(tmp_path):
    db = add_job(tmp_path / "t.db", [({"T": 1}, "wrong"), ({"T": 2}, [2.0]), ({"T": 3}, [1.0])], arch="9.0")

    assert module(db)["pick"](arch=75) == {"T": 3}
    assert json.loads(run("export", db).stdout)["jobs"][0]["default"] is None


def test_a_stale_pick_is_not_shipped_when_the_latest_tuning_has_none(db):
    add_job(db, ROWS, SIZES, device="H100", arch="9.0", finished=False)

    done = run("export", db, "--device", "H100")

    assert (done.exit_code, done.stdout) == (1, "")
    assert "cut short" in done.stderr


@pytest.mark.parametrize("kind", ["c", "sh"])
def test_a_workload_that_was_tuned_only_on_an_older_source_is_not_shipped(tmp_path, kind):
    source = written(tmp_path / f"k.{kind}", (KERNELS / "wait.c").read_text() if kind == "c" else "echo took $1 s\n")

    def tuned(n):
        if kind == "c":
            job = doubling_job(tt.CKernel(source, "twice"), {"MICROS": [10]}, workloads={"n": [n]})
        else:
            command = tt.Command(["sh", source, "{n}", "{A}"], time=r"took (\S+)")
            job = tt.Job(command, first_is_default({"A": [1]}), workloads={"n": [n]})
        tt.tune(job, db=tmp_path / "t.db")
        done = run("export", tmp_path / "t.db")
        sizes = sorted(pick["workload"]["n"] for pick in json.loads(done.stdout)["jobs"][0]["picks"])
        return sizes, "(n=8) is left out: its source or compiler has changed" in done.stderr

    tuned(8)
    before = tuned(16)
    source.write_text(source.read_text() + "\n\n")

    assert (before, tuned(16)) == (([8, 16], False), ([16], True))


def test_of_two_devices_with_one_architecture_the_later_is_dispatched(db):
    add_job(db, [ROWS[0], ({"TILE": 32}, [1.0] * 3)], SIZES, device="H200", arch="9.0")

    assert module(db)["pick"](90, 100) == {"TILE": 32}
    assert "H100" in run("export", db, "--format", "header").stderr
    assert {each.device for each in read_picks(exported(db, "p.json"))} == {"A100", "H100", "H200"}


@pytest.fixture
def hostile(tmp_path):
    rows = [
        ({HOSTILE: "a", "T": "a"}, [2.0]),
        ({HOSTILE: "b", "T": HOSTILE}, [1.0]),
        ({HOSTILE: "c", "T": "-c"}, "wrong"),
    ]
    return add_job(tmp_path / "t.db", rows, [{"class": HOSTILE}], name=f"k {HOSTILE}", device=HOSTILE)


@pytest.mark.parametrize("compiler", COMPILERS, ids=["c", "c++"])
def test_names_and_values_stay_text_in_the_header(hostile, compiler):
    name = "k_1_1_script_img_src_x_onerror_alert_1_frac_error"
    body = f"fputs({name}_T[{name}_pick(T)], stdout);"

    assert output_of(hostile, compiler, body, before=f"#define {name.upper()}_CONFIG 1") == HOSTILE


def test_names_and_values_stay_text_in_the_module_and_the_csv(hostile):
    cells = [cell for row in csv.reader(io.StringIO(run("export", hostile, "--format", "csv").stdout)) for cell in row]

    assert module(hostile)["PICKS"][f"k {HOSTILE}"](HOSTILE) == {HOSTILE: "b", "T": HOSTILE}
    assert f"'{HOSTILE}" in cells
    assert not [cell for cell in cells if cell.startswith(("=", "-", "+", "@"))]


def test_our_t4_keeps_the_published_schema(db):
    validate = pytest.importorskip("jsonschema").validate
    if not (package := importlib.util.find_spec("kernel_tuner")):
        pytest.skip("needs the schema in the kernel_tuner package")
    with open(f"{package.submodule_search_locations[0]}/schema/T4/1.0.0/results-schema.json") as file:
        schema = json.load(file)

    document = json.loads(exported(db, "r.t4.json").read_text())

    validate(document, schema)
    assert len(document["results"]) == 3 * (len(ROWS) + 2)


def test_our_t4_reads_back_with_each_workloads_best(db):
    records = read_records(exported(db, "r.t4.json", "--device", "H100"))

    assert [(*each.info.workloads.values(), each.pick.best["TILE"]) for each in records] == list(
        zip(SIZES, [2, 4, 8], strict=True)
    )
    assert (records[0].pick.times, records[0].trials[-1].status) == ({"n=100": 1.0}, "wrong")


def test_a_real_tuning_exports_its_pick_and_reads_back_from_csv(tmp_path):
    result = tt.tune(waiting_job([2000, 100]), db=tmp_path / "t.db")

    (record,) = read_records(exported(tmp_path / "t.db", "trials.csv"))

    assert module(tmp_path / "t.db")["pick"]() == result.best == record.pick.best == {"MICROS": 100}


def test_a_shipped_pick_carries_its_sources_hash_and_a_file_without_one_loads(db, tmp_path):
    tt.tune(waiting_job([1]), db=tmp_path / "real.db")
    (record,) = read_records(tmp_path / "real.db")

    (pick,) = read_picks(exported(tmp_path / "real.db", "real.json"))

    assert pick.source == record.info.source != ""
    assert '"source"' not in exported(db, "bare.json").read_text()
    assert {each.source for each in read_picks(tmp_path / "bare.json")} == {""}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--format", "heder"], "Did you mean header?"),
        (["-o", "x.yaml"], "names no format"),
        (["--within", "2"], "0.02 for 2%"),
        (["--job", "kk"], "Did you mean k?"),
        (["--device", "B200"], "no device like B200"),
        (["--format", "csv", "-o", "t.db"], "the file being read"),
        (["-o", "t.db/x.h"], "cannot be written"),
    ],
)
def test_bad_options_are_refused_and_the_store_is_untouched(db, monkeypatch, flags, said):
    monkeypatch.chdir(db.parent)
    before = db.read_bytes()

    done = run("export", db, *flags)

    assert (done.exit_code, db.read_bytes()) == (2, before)
    assert said in done.stderr


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "is empty"),
        ('{"format": "truetune-picks", "version": 1, "jobs": [', "cut off"),
        ('{"results": []}', "not a file of picks"),
        ('{"format": "truetune-picks", "version": 2}', "Upgrade"),
        ('{"format": "truetune-picks", "version": 1, "jobs": [{"name": "k"}]}', "job 1 has no device"),
    ],
)
def test_a_bad_file_of_picks_is_refused(tmp_path, text, said):
    with pytest.raises(tt.InputError, match=f"p.json: .*{said}"):
        read_picks(written(tmp_path / "p.json", text))


@pytest.mark.parametrize("name", ["kernel.h", "job.py"])
def test_an_export_replaces_an_earlier_one_but_never_a_users_source(db, name):
    mine = written(db.parent / name, "mine")

    done = run("export", db, "-o", mine)

    assert (done.exit_code, mine.read_text()) == (2, "mine")
    mine.unlink()
    assert exported(db, name, "--device", "A100").read_text() != exported(db, name).read_text()


def test_the_usual_store_needs_no_name_and_a_job_file_is_not_called_a_damaged_store(db, monkeypatch):
    monkeypatch.chdir(db.rename(db.with_name("truetune.db")).parent)

    assert json.loads(run("export").stdout)["jobs"]
    assert "job.py holds no results" in run("export", written(db.with_name("job.py"), "job = 1")).stderr


def test_a_pick_that_is_withdrawn_for_a_failed_default_leaves_the_others_to_export(tmp_path):
    rows = [({"TILE": 1}, "wrong"), ({"TILE": 2}, [1.0])]
    for name in ("withdrawn", "kept"):
        db = add_job(tmp_path / "t.db", rows, [{"call": "c"}], name)

    withdraw(db, {("withdrawn", "GPU", "c")})

    assert [job["name"] for job in json.loads(run("export", db, "--format", "json").stdout)["jobs"]] == ["kept"]


def test_a_default_that_fails_after_the_verdict_is_no_fallback(tmp_path):
    db = add_job(tmp_path / "t.db", ROWS, SIZES)
    with Store(db) as store:
        (job,) = store.jobs()
        job.add_trials([(0, replace(job.record().trials[0], status=Status.UNSTABLE))])

    assert json.loads(run("export", db, "--format", "json").stdout)["jobs"][0]["default"] is None

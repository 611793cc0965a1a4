"""`truetune capture`, `tune FOLDER` and `run`, and `tt.apply`. One capture and one tuning serve most of the tests."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import written
from stores import run
from triton_kernels import DEVICE, torch, triton

import truetune as tt
from truetune.cli.jobfile import jobs_in
from truetune.core.backend import NO_CODE, Runnable
from truetune.core.config import Config
from truetune.core.trial import Failure
from truetune.engine.session.options import Options
from truetune.engine.session.session import open_session
from truetune.integrations.programs.files import read_index, read_launches, sealed

# isort: split
import program_kernels as program

pytestmark = pytest.mark.xdist_group("programs")
interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="it watches Triton's interpreter")
TESTS = str(Path(program.__file__).parent)


def truetune(folder, *arguments, **options):
    command = [sys.executable, "-m", "truetune", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    # Every kernel gets a job, however the machine's load has shared out the time.
    with chdir(folder), pytest.MonkeyPatch.context() as patch, (folder / "out").open("w") as out:
        patch.setattr("truetune.integrations.programs.folder.LEAST_SHARE", 0)
        patch.setattr("truetune.integrations.programs.summary.LEAST_SHARE", 0)
        patch.setattr(subprocess, "Popen", lambda *a, start=subprocess.Popen, **k: start(*a, **k, stdout=out))
        done = run("capture", "--", sys.executable, program.__file__)
    return SimpleNamespace(folder=folder / "captured", done=done, printed=(folder / "out").read_text())


def copy_of(captured, to, *names):
    """Return a copy of the capture in which the user has removed all jobs but some."""
    shutil.copytree(captured.folder, to / "captured")
    for each in (to / "captured").iterdir():
        if each.is_dir() and each.name not in names:
            shutil.rmtree(each)
    return to / "captured"


def launch_of(captured, name):
    ((first, *_),) = read_launches(captured.folder / name / "launches.json").calls.values()
    return first


@pytest.fixture(scope="module")
def tuned(captured, tmp_path_factory):
    folder = copy_of(captured, tmp_path_factory.mktemp("tuned"), "doubled", "block_sums")
    done = run("tune", folder, "--db", folder.parent / "t.db", "--json", "--budget", 9)
    assert done.exit_code == 0, done.stderr
    results = {each["job"]: each for each in map(json.loads, done.stdout.splitlines())}
    return SimpleNamespace(db=folder.parent / "t.db", results=results)


def picks_file(captured, path, name, config, **changes):
    """Write what `export` would, had this config won."""
    from truetune.capture.source import source_hash
    from truetune.devices.torch.devices import name_of

    (call,) = read_launches(captured.folder / name / "launches.json").calls
    source = source_hash((captured.folder / name / "kernel.py").read_text())
    pick = {"workload": {"shape": "", "call": call}, "config": config, "source": source}
    job = {"name": name, "device": changes.pop("device", name_of(torch.device(DEVICE))), "picks": [pick | changes]}
    path.write_text(json.dumps({"format": "truetune-picks", "version": 1, "jobs": [job]}))
    return path


@pytest.fixture
def grids(monkeypatch):
    """The first size of each grid that the interpreter runs."""
    from triton.runtime.interpreter import interpreter_builder as builder

    seen, original = [], builder.set_grid_dim
    monkeypatch.setattr(builder, "set_grid_dim", lambda *grid: seen.append(grid[0]) or original(*grid))
    return seen


def counts(text):
    return tuple(
        map(int, re.search(r"truetune: (\d+) of Triton's launches .* and (\d+) ran as written", text).groups())
    )


# Capturing


def test_the_program_keeps_its_results_its_output_and_its_status(captured):
    assert (captured.printed, captured.done.stdout, captured.done.exit_code) == ("right\n", "", 3)


@interpreted
def test_kernels_are_ranked_and_a_tuners_trials_do_not_count(captured):
    rows = re.findall(r"(?m)^ *([\d.]+)% +[\d.]+ \S+ +(\d+)  (\w+)", captured.done.stderr)
    shares, launches = [float(each[0]) for each in rows], {name: int(count) for _, count, name in rows}

    assert shares == sorted(shares, reverse=True)
    assert (launches["doubled"], launches["negated"], launches["gathered"]) == (5, 4, 1)
    assert re.search(r"The kernels that can be tuned take \d+% of", captured.done.stderr)


def test_what_cannot_be_captured_or_was_only_a_warm_up_is_named(captured):
    assert "through_table could not be captured: it takes addresses as numbers" in captured.done.stderr
    assert "squared was seen only on a warm-up's constant values" in captured.done.stderr
    assert not re.search("(doubled|gathered) was seen only", captured.done.stderr)


@pytest.mark.parametrize(("make_rows", "is_blank"), [(torch.randn, False), (torch.zeros, True)])
def test_a_norms_weights_of_ones_make_no_warm_up_of_large_real_values(tmp_path, make_rows, is_blank):
    from truetune.capture.access import Access
    from truetune.capture.call import LiveCall
    from truetune.capture.saving import save, was_blank

    tensors = program.rand(64), make_rows(1 << 23, device=DEVICE), torch.ones(64, device=DEVICE)
    call = LiveCall(["out", "rows", "weights"], tensors, {}, tensors[0].device)

    launch = save(call, Access(frozenset({1, 2}), frozenset({0})), (1, 1, 1), {}, tmp_path / "values.npz")

    assert was_blank(call, launch) == is_blank


def test_the_folder_is_private(captured):
    assert [each for each in (captured.folder, *captured.folder.rglob("*")) if each.stat().st_mode & 0o077] == []
    assert [each.name for each in captured.folder.parent.iterdir() if each.name.startswith(".")] == []


def case_of(folder, seed=0):
    from truetune.cases.inputs import Inputs
    from truetune.cases.recipe import Maker, Recipe

    with jobs_in(folder / "job.py") as (job,):
        return Maker(Inputs.of(job)).make(Recipe(job.workloads[0], seed)).case


def test_real_values_replace_a_warm_ups_and_keep_their_strides_and_offset(captured):
    case = case_of(captured.folder / "doubled")
    (x,) = (each for each in case.arrays if each.name == "x")

    assert (x.layout.strides, x.layout.offset) == ((2,), 2)
    assert np.array_equal(case.data["x"].view(np.float32), program.rand(102).cpu())


def test_a_killed_childs_pool_makes_a_small_file_and_comes_back_with_its_indices(captured):
    (file,) = (captured.folder / "gathered").glob("*.npz")
    case = case_of(captured.folder / "gathered")
    pool, slots = case.data["pool"].view(np.float32).reshape(-1, 32), case.data["slots"].view(np.int64)

    assert file.stat().st_size < 1 << 20 and dict(np.load(file, allow_pickle=False))
    assert len(pool) == program.POOL_ROWS and slots.tolist() == [60_001 * each for each in range(16)]
    assert np.isfinite(pool[slots]).all() and len(np.unique(pool[slots], axis=0)) == 16


def test_a_job_has_the_programs_setting_as_its_default_and_needs_none_of_its_files(captured):
    with jobs_in(captured.folder / "negated" / "job.py") as (job,):
        assert job.space.default["BLOCK"] == 16 and job.space.parameters["BLOCK"] == (4, 8, 16, 32, 64)
    source = (captured.folder / "doubled" / "kernel.py").read_text()

    assert "FACTOR = tl.constexpr(2.0)" in source and "def scaled" in source and "program_kernels" not in source


def test_a_capture_never_replaces_a_users_files(captured, tmp_path):
    edited, other = copy_of(captured, tmp_path, "doubled"), written(tmp_path / "mine" / "notes.txt", "mine").parent
    marker = ["--", sys.executable, "-c", f"open({str(tmp_path / 'ran')!r}, 'a').write('.')"]

    assert "no kernel was seen" in run("capture", "-o", edited, *marker).stderr and (edited / "doubled").is_dir()
    with (edited / "doubled" / "job.py").open("a") as job:
        job.write("# mine\n")
    assert "doubled was added or edited" in run("capture", "-o", edited, *marker).stderr
    assert "is not a capture" in run("capture", "-o", other, *marker).stderr
    assert (tmp_path / "ran").read_text() == "."


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_goes_to_the_program_and_what_it_has_seen_is_still_reported(tmp_path, number):
    code = """
        import time
        from truetune.integrations.programs.task import ProgramTask
        others = {"_Z4gemmPf": [7, 0.5], "triton_poi_0": [1, 1.5]}
        ProgramTask.of_this_process().answer("p", {"kernels": [], "others": others})
        print("ready", flush=True)
        time.sleep(60)
    """
    command = [sys.executable, "-m", "truetune", "capture", "--", sys.executable, written(tmp_path / "p.py", code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes) as process:
        process.stdout.readline()
        process.send_signal(number)
        said = process.communicate()[1]

    assert process.returncode == 128 + number
    assert re.search(r"75.0% .* triton_poi_0 +Inductor's own\n25.0% .* 7  gemm\n", said)
    assert "take 0% of the device's time" in said


@pytest.mark.parametrize("words", [["capture"], ["run", "--picks", "none.json"]], ids=["capture", "run"])
def test_the_status_is_the_programs_though_nobody_reads_standard_error(tmp_path, words):
    written(tmp_path / "none.json", json.dumps({"format": "truetune-picks", "version": 1, "jobs": []}))
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        command = [sys.executable, "-m", "truetune", *words, "--", "sh", "-c", "exit 7"]
        assert subprocess.run(command, cwd=tmp_path, stderr=closed).returncode == 7


def test_a_programs_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    written(tmp_path / "site" / "sitecustomize.py", "MARK = 5")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "site"), os.getenv("PYTHONPATH", "")]))
    code = "import sys, sitecustomize; sys.exit(sitecustomize.MARK + ('torch' in sys.modules))"

    assert run("capture", "-o", tmp_path / "c", "--", sys.executable, "-c", code).exit_code == 5


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["capture", "--", "serve.py"], "Run it as: python serve.py"),
        (["run", "--", "true"], "truetune.db is not a file. Tune a capture first"),
        (["tune", "."], "has no capture.json, so it is not a capture"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, arguments, said):
    monkeypatch.chdir(tmp_path)
    done = run(*arguments)

    assert done.exit_code == 2 and said in done.stderr


# Tuning


def by_block(result):
    return {each["config"]["BLOCK"]: each["status"] for each in result["trials"] if len(each["config"]) == 1}


@interpreted
def test_each_tile_gets_the_grid_that_goes_with_it(tuned):
    result = tuned.results["doubled"]

    assert by_block(result) == dict.fromkeys([4, 8, 16, 32, 64], "ok") and result["verified"] == "default"


@interpreted
def test_a_size_that_was_no_tile_is_never_picked(tuned):
    result = tuned.results["block_sums"]

    assert result["best"] == {"BLOCK": 16}
    assert [block for block, status in by_block(result).items() if status == "ok"] == [16]


@interpreted
def test_a_tile_that_is_right_only_on_the_captured_lengths_is_never_picked(captured, tmp_path):
    """The lengths were 20 and 16. The user offers only the two wrong blocks."""
    job = copy_of(captured, tmp_path, "ragged") / "ragged" / "job.py"
    assert "[2, 4, 8, 16]" in job.read_text()
    job.write_text(job.read_text().replace("[2, 4, 8, 16]", "[4, 8, 32]"))

    def passes(block, seed):
        with problem.backend.open(problem.devices[0], case_of(job.parent, seed)) as runner:
            runner.check(own := Runnable(Config(BLOCK=8), NO_CODE), 60, adopt=True)
            outcome = runner.check(Runnable(Config(BLOCK=block), NO_CODE, baseline=own.config), 60)
        return not isinstance(outcome, Failure)

    with jobs_in(job) as (loaded,), open_session() as session, session.prepared(loaded, Options()) as (problem,):
        refusal, verdicts = problem.screen(Config(BLOCK=32), loaded.workloads[0]), [passes(4, 0), passes(4, 1)]

    assert "holds all of the longest length" in refusal.detail
    assert verdicts == [True, False]


@interpreted
def test_exact_keeps_only_the_defaults_very_bits(tmp_path):
    code = """
        import numpy as np, truetune as tt
        total = tt.Function(lambda x, parts: sum(each.sum(0) for each in np.split(x, abs(parts))))
        x = np.random.default_rng(0).standard_normal((64, 64), np.float32)
        space = tt.Space({"parts": [1, -1, 8]}, default={"parts": 1})
        job = tt.Job(total, space, arguments={"x": x}, reference=lambda x: x.sum(0, np.float64))
    """
    results = [
        json.loads(run("tune", written(tmp_path / "job.py", code), "--db", tmp_path / "t.db", "--json", *flag).stdout)
        for flag in ([], ["--exact"])
    ]

    loose, exact = ({each["config"]["parts"]: each["status"] for each in result["trials"]} for result in results)
    assert (loose, exact) == ({1: "ok", -1: "ok", 8: "ok"}, {1: "ok", -1: "ok", 8: "wrong"})


@interpreted
def test_no_config_stands_in_where_the_programs_own_setting_fails(captured, tmp_path):
    folder = copy_of(captured, tmp_path, "negated")
    source = (kernel := folder / "negated" / "kernel.py").read_text()
    kernel.write_text(source.replace("    i = ", "    tl.static_assert(BLOCK != 16)\n    i = "))

    done = run("tune", folder, "--db", tmp_path / "t.db", "--json", "--exact")

    assert done.exit_code == 1 and "ok" not in by_block(json.loads(done.stdout)).values()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('default={"BLOCK": 16', 'default={"BLOCK": 32', "must be the program's own setting"),
        ('"call": "', '"call": "0', "no launch was saved of the call"),
        ("each=False", "reference=lambda: None", "its default is the reference"),
    ],
)
def test_an_edit_that_would_change_the_reference_is_refused(captured, tmp_path, old, new, said):
    job = copy_of(captured, tmp_path, "negated") / "negated" / "job.py"
    job.write_text(job.read_text().replace(old, new))

    done = run("tune", job.parents[1], "--dry-run")

    assert done.exit_code == 2 and said in done.stderr


def test_a_capture_whose_jobs_were_all_removed_is_refused(captured, tmp_path):
    done = run("tune", copy_of(captured, tmp_path), "--db", tmp_path / "t.db")

    assert done.exit_code == 2 and "has no job left" in done.stderr


@pytest.mark.parametrize(
    ("taken", "limits"),
    [(lambda limit: limit + 7, [26.3, 13.25]), (lambda limit: 1, [26.3] * 3)],
    ids=["each overruns", "each ends early"],
)
def test_one_time_limit_covers_the_folder_and_goes_first_to_the_largest_share(
    captured, tmp_path, monkeypatch, taken, limits
):
    folder, given, now = copy_of(captured, tmp_path, "doubled", "negated", "gathered"), {}, [0.0]
    index = json.loads((folder / "capture.json").read_text())
    for job in index["jobs"]:
        job["shares"] = {"": {"negated": 0.64, "gathered": 0.16, "doubled": 0.04}.get(job["folder"], 0)}
    (folder / "capture.json").write_text(json.dumps(index))

    def tune(session, job, options):
        given[job.name] = options.time_limit
        now[0] += taken(options.time_limit)
        return []

    monkeypatch.setattr("truetune.engine.session.session.Session.tune", tune)
    for module in ("tune", "folder"):
        monkeypatch.setattr(f"truetune.cli.{module}.time", SimpleNamespace(monotonic=lambda: now[0]))
    said = run("tune", folder, "--db", tmp_path / "t.db", "--time-limit", 56).stderr

    assert given == pytest.approx(dict(zip(["negated", "gathered", "doubled"], limits, strict=False)), abs=0.1)
    assert ("no time was left for doubled" in said) == ("doubled" not in given)


# Running with picks


@interpreted
def test_a_store_and_its_export_serve_the_pick_that_was_validated(tuned, grids, tmp_path):
    run("export", tuned.db, "-o", tmp_path / "picks.json", "--within", 0)

    for picks in (tuned.db, tmp_path / "picks.json"):
        with tt.apply(picks):
            assert program.double()

    assert grids == [triton.cdiv(50, tuned.results["doubled"]["best"]["BLOCK"])] * 2


@interpreted
def test_a_pick_serves_its_kind_of_call_and_no_other(captured, tmp_path, grids, capsys):
    with tt.apply(picks_file(captured, tmp_path / "p.json", "doubled", {"BLOCK": 64})):
        assert all(program.double(n) for n in (50, 58, 51, 64, 100))
        assert program.double(block=32) and program.double(x=program.rand(102)[1:-1:2])
    assert program.double()

    assert grids == [1, 1, 4, 4, 7, 2, 4, 4] and counts(capsys.readouterr().err) == (2, 5)


@pytest.mark.parametrize("nested", [lambda each: each, lambda each: (each, 2), triton.language.constexpr])
def test_equal_numbers_of_other_types_share_no_compiled_kernel_and_no_pick(nested):
    from truetune.integrations.programs.calls import JitKernel, quick_key

    calls = [(None, None, 50, nested(each), 16) for each in (1, 1.0, True, 0, 0.0, False)]

    assert len({quick_key(each, ()) for each in calls}) == 6
    assert len({JitKernel(program.doubled).call(each, {}, (4, 1, 1)).kind for each in calls}) == 6


@pytest.mark.parametrize("change", [{"source": "0" * 32}, {"device": "another"}, {"verified": False}], ids=str)
def test_a_pick_for_another_source_or_device_or_without_proof_serves_nothing(captured, tmp_path, capsys, change):
    with tt.apply(picks_file(captured, tmp_path / "p.json", "doubled", {"BLOCK": 64}, **change)):
        assert program.double()

    assert counts(capsys.readouterr().err) == (0, 1)


def test_a_block_that_must_cover_its_data_serves_only_the_very_call(captured, tmp_path, capsys):
    """3 by 5 and 3 by 7 are of one kind, and only the first fits in 16."""
    with tt.apply(picks_file(captured, tmp_path / "p.json", "row_sums", {"BLOCK": 16})):
        assert program.sum_rows(3, 5) and program.sum_rows(3, 7)

    assert counts(capsys.readouterr().err) == (1, 1)


@interpreted
def test_a_tuners_choice_gets_its_pick_and_stays_its_best_config(captured, tmp_path, grids, capsys):
    with tt.apply(picks_file(captured, tmp_path / "p.json", "negated", {"BLOCK": 64})):
        assert program.negate() and program.tuned.best_config.kwargs == {"BLOCK": 16}

    assert grids[-1] == 1 and counts(capsys.readouterr().err) == (1, 0)


def test_run_serves_a_child_process_and_measures_both_settings(captured, tmp_path):
    code = (
        f"import sys; sys.path.append({TESTS!r}); import program_kernels as p; assert all(p.double() for _ in [0] * 30)"
    )
    parent = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', sys.argv[1]]) + 7)"
    picks = picks_file(captured, tmp_path / "p.json", "doubled", {"BLOCK": 64})

    done = run("run", "--picks", picks, "--measure", "--", sys.executable, "-c", parent, code)

    assert done.exit_code == 7 and counts(done.stderr) == (30, 0)
    assert re.search(r"BLOCK=64 +15  [\d.]+x \(interval", done.stderr)


def measuring(picks, own, picked):
    """Run a program that reports these times for 20 pairs of calls of each pick, and a second for all other kernels."""
    code = f"""if 1:
        from truetune.integrations.programs.task import ProgramTask
        task, side = ProgramTask.of_this_process(), lambda s: dict(count=20, seconds=20 * s, recent=[s] * 20)
        ours = [i for i, each in enumerate(task.picks) if each["name"] == "doubled"]
        picks = [dict(number=i, served=40, own=side({own}), picked=side({picked})) for i in ours]
        kernel = dict(name="doubled", trouble="", as_written=0, has_picks=True, picks=picks)
        task.answer("p", dict(kernels=[kernel], others=dict(gemm=[1, 1.0])))
    """
    return run("run", "--picks", picks, "--measure", "--", sys.executable, "-c", code).stderr


def test_measuring_gives_each_gain_and_the_wholes(captured, tmp_path):
    picks = picks_file(captured, tmp_path / "p.json", "doubled", {"BLOCK": 64})
    before, said = picks.read_text(), measuring(picks, own=0.025, picked=0.0125)

    assert "2.000x (interval 2.000 to 2.000)" in said and "All kernels on the device together: 1.333x" in said
    assert picks.read_text() == before


@pytest.mark.parametrize("kind", ["store", "file"])
def test_a_pick_that_loses_in_the_program_is_withdrawn(captured, tuned, tmp_path, capsys, kind):
    picks = picks_file(captured, tmp_path / "p.json", "doubled", {"BLOCK": 64})
    picks = shutil.copy(tuned.db, tmp_path) if kind == "store" else picks

    assert "so it is withdrawn" in measuring(picks, own=0.01, picked=0.02)
    with tt.apply(picks):
        assert program.double()
    assert counts(capsys.readouterr().err) == (0, 1)


# The reader of captures


def places_in(value, path=()):
    yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from places_in(value[key], (*path, key))


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**70) | st.floats() | st.sampled_from(["", "x", "in", "../x", "int8"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["tensor", "constexpr", "x"]), inner),
    max_leaves=4,
)


@settings(max_examples=150)
@given(data=st.data(), name=st.sampled_from(["capture.json", "doubled/launches.json"]), value=ANY_JSON)
def test_a_damaged_capture_is_refused_or_stays_inside_its_memory_and_folder(
    captured, tmp_path_factory, data, name, value
):
    document, file = json.loads((captured.folder / name).read_text()), tmp_path_factory.getbasetemp() / Path(name).name
    *path, last = data.draw(st.sampled_from(list(places_in(document))[1:]))
    parent = document
    for key in path:
        parent = parent[key]
    parent[last] = value
    if len(path) > 2 and path[0] == "calls":  # so that the damage itself must be found
        launches = document["calls"][path[1]]
        launches[path[2]] = sealed(launches[path[2]], path[1])
    file.write_text(json.dumps(document))

    try:
        found = read_index(file.parent) if name == "capture.json" else read_launches(file)
    except tt.InputError as error:
        assert str(error).startswith(str(file))
        return
    if name == "capture.json":
        assert all("/" not in each.folder and 0 <= min(each.shares.values(), default=0) <= 1 for each in found)
        return
    for launch in (each for launches in found.calls.values() for each in launches):
        assert "/" not in launch.values and len(launch.grid) == 3 and min(launch.grid) > 0
        assert all(0 < each.layout.nbytes <= launch.storages[each.storage].size for each in launch.views.values())


@pytest.mark.parametrize("damage", ["newer", "cut", "pickled", "short"])
def test_another_version_and_damaged_values_are_named(captured, tmp_path, damage):
    folder = copy_of(captured, tmp_path, "doubled") / "doubled"
    values = folder / launch_of(captured, "doubled").values
    if damage == "newer":
        (folder / "launches.json").write_text(json.dumps({"format": "truetune-capture", "version": 2}))
    elif damage == "cut":
        values.write_bytes(values.read_bytes()[:300])
    else:
        np.savez(values, **{"x bytes": np.array([print], object) if damage == "pickled" else np.zeros(3, np.uint8)})

    with pytest.raises(
        tt.InputError, match="version is 2, not 1" if damage == "newer" else "Capture the program again"
    ):
        case_of(folder)


def test_an_edited_launch_is_refused_since_its_pick_would_serve_another_call(captured, tmp_path):
    file = copy_of(captured, tmp_path, "doubled") / "doubled" / "launches.json"
    file.write_text(file.read_text().replace('"n": 50', '"n": 5'))

    assert "has been edited" in run("tune", file.parents[1], "--db", tmp_path / "t.db").stderr


# On a GPU

GPU_PROGRAM = """
    import sys, time, torch, triton
    sys.path.append({tests!r})
    from program_kernels import doubled

    def layer(x):
        out = torch.empty_like(x)
        doubled[(triton.cdiv(len(x), 64),)](out, x.sin(), len(x), 1, BLOCK=64, num_warps=4)
        return out

    x, run = torch.randn(1 << 22, device="cuda"), torch.compile(layer) if sys.argv[1] == "compiled" else layer
    out = run(x)
    if sys.argv[1] == "graph":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            time.sleep(0.6)  # the journal's thread reads the device's records meanwhile
            outs = [layer(x) for _ in range(4)]
    for _ in range(40):
        x.normal_()
        out = (graph.replay() or sum(outs) / 4) if sys.argv[1] == "graph" else run(x)
        assert torch.allclose(out, 2 * x.sin())
"""


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["graph", "compiled"])
def test_on_a_gpu_the_three_commands_make_a_program_faster(tmp_path, mode):
    command = "--", sys.executable, written(tmp_path / "p.py", GPU_PROGRAM.format(tests=TESTS)), mode
    variables = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}

    seen = truetune(tmp_path, "capture", *command, env=variables)
    assert seen.returncode == 0 and "of the device's time" in seen.stderr, seen.stderr
    assert re.search(rf" {161 if mode == 'graph' else 41}  \S*doubled\S* +can be tuned", seen.stderr), seen.stderr
    tuning = truetune(tmp_path, "tune", "captured", "--budget", 10)
    assert "The picks should save" in tuning.stdout, tuning.stdout + tuning.stderr
    ran = truetune(tmp_path, "run", "--measure", *command, env=variables)

    assert ran.returncode == 0 and counts(ran.stderr) == (5 if mode == "graph" else 41, 0), ran.stderr
    assert float(re.search(r"together: .*interval ([\d.]+)", ran.stderr)[1]) > 1, ran.stderr

"""`truetune suite`, on a real CMake project whose executables speak NVBench's protocol without a GPU."""

import json
import os
import re
import shutil
import subprocess
from collections import Counter
from importlib import metadata
from pathlib import Path

import pytest
from jobs import EXAMPLES, KERNELS, written
from typer.testing import CliRunner

from truetune.backends.nvbench.inputs import BuildInputs
from truetune.backends.nvbench.priority import keeps_types
from truetune.backends.nvbench.sources import SourceFolder
from truetune.backends.nvbench.suite import find_benchmarks
from truetune.cli import app
from truetune.formats.records import read_records

STAND_IN = Path(__file__).parents[1] / "standin"
SIZES = "Elements{io}[pow2]"
SUM = ("-R", "cub.bench.reduce")
I8 = ("-a", "T{ct}=I8")


def suite(*arguments):
    return CliRunner().invoke(app, ["suite", *map(str, arguments)], catch_exceptions=False)


def results(*arguments):
    done = suite(*arguments, "--json")
    assert done.exit_code == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def refusal(*arguments):
    done = suite(*arguments)
    assert done.exit_code == 2
    return done.stderr


def configured(folder, generator, *settings):
    if not shutil.which("cmake") or not shutil.which("ninja" if generator == "Ninja" else "make"):
        pytest.skip(f"needs CMake and {generator}")
    source, build = shutil.copytree(STAND_IN, folder / "the source"), folder / "the build"
    subprocess.run(["cmake", "-S", source, "-B", build, "-G", generator, *settings], check=True, capture_output=True)
    return build


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return configured(tmp_path_factory.mktemp("ninja"), "Ninja")


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    """Returns each run of an executable so far: who ran, and on which exponents."""
    log = tmp_path / "runs.log"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STANDIN_LOG", str(log))
    return lambda: [(who, sizes) for who, *sizes in map(str.split, log.read_text().splitlines())]


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A folder of annotated files, with a C compiler for nvcc and the stand-in for the wheel."""
    written(tmp_path / "site/cuda_bench-0.dist-info/METADATA", "Name: cuda-bench\nVersion: 0\n")
    shutil.copy(STAND_IN / "nvbench.h", written(tmp_path / "site/cuda/bench/cu13/nvbench/include/nvbench.h", ""))
    script = """\
        #!/bin/sh
        [ "$1" = --version ] && exec echo "release 13.0"
        for word; do
          shift
          case $word in -std=*|--extended-lambda|-arch=*|-gencode=*|*.a|-lnvbench) ;; *) set -- "$@" "$word";; esac
        done
        exec cc -x c "$@" -O0
    """
    written(tmp_path / "nvcc", script).chmod(0o700)
    monkeypatch.setenv("CUDACXX", str(tmp_path / "nvcc"))
    monkeypatch.syspath_prepend(tmp_path / "site")
    return written(tmp_path / "benches/reduce/sum.cu", (STAND_IN / "bench/reduce/sum.cu").read_text()).parents[1]


def test_each_compile_time_workload_gets_its_own_pick_from_few_runs_and_a_rerun_runs_nothing(build, runs):
    header = (build / "cub.bench.reduce.sum.variant.h").read_text()

    first, second = results(build, *SUM, "--jobs", 2)

    assert (first["job"], first["best"]) == ("cub.bench.reduce.sum[T{ct}=I8]", {"TUNE_ITEMS": 2, "TUNE_BIAS": -1})
    assert (second["job"], second["best"]) == ("cub.bench.reduce.sum[T{ct}=I32]", {"TUNE_ITEMS": 3, "TUNE_BIAS": -1})
    assert (first["verdict"], first["verified"], first["device"]) == ("faster", "none", "Stand-in GPU")
    assert first["speedup"] == pytest.approx(1.068015, abs=1e-4)
    assert first["search"].startswith("exhaustive: the space has 6 configs")
    assert [trial["partial"] for trial in first["trials"]] == [False] * 7
    assert (build / "cub.bench.reduce.sum.variant.h").read_text() == header
    assert Counter(who for who, _ in runs())["items=1"] == 2 * 2  # once for each type and bias
    assert {len(sizes) for _, sizes in runs()} == {4}
    for record in read_records(Path("truetune.db")):  # no two runs give the same time
        samples = [(r.workload, time) for r in record.rounds for each in r.samples.values() for time in each]
        assert len(set(samples)) == len(samples)

    count = len(runs())
    with open(build.with_name("the source") / "bench/plain.cu", "a") as unrelated:
        unrelated.write("// edited\n")
    table = suite(build, *SUM, *I8).stdout.splitlines()

    assert len(runs()) == count
    assert [line.split()[0] for line in table[-9:-5]] == ["variant", "ipt_2.bif_-1", "base", "ipt_3.bif_0"]


def test_a_makefile_build_on_a_narrowed_axis_keeps_the_declared_weights(tmp_path, runs, monkeypatch):
    monkeypatch.setenv("STANDIN_OLD", "1")  # a release without --no-batch or sample-count
    build = configured(tmp_path, "Unix Makefiles")

    (result,) = results(build, *SUM, *I8, "-a", f"{SIZES}=[28,24]", "--jobs", 1)

    assert result["speedup"] == pytest.approx((0.98 * 1.1 + 0.995528 * 1.2) / 1.975528, abs=1e-4)
    assert {size for _, sizes in runs() for size in sizes} == {"24", "28"}


def test_a_failure_costs_one_variant_and_a_state_that_base_cannot_run_is_dropped(build):
    (result,) = results(build, "-R", "cub.bench.faulty", *I8, "--trial-timeout", 2, "--jobs", 1)

    trials = {trial["config"].get("TUNE_ITEMS"): trial for trial in result["trials"]}
    assert {items: trial["status"] for items, trial in trials.items()} == {
        None: "ok",
        1: "screened",
        2: "crashed",
        3: "timeout",
        4: "launch_failed",
        5: "ok",
        6: "ok",
        7: "build_failed",
    }
    assert trials[1]["detail"].endswith("faulty.cu, line 5 rules it out: one item is too few.")
    assert "seven is too many" in trials[7]["detail"]
    assert (trials[4]["score"], trials[4]["detail"]) == (None, f"on {SIZES}=28, NVBench skipped it: Too large.")
    assert (result["best"], set(result["times"])) == ({"TUNE_ITEMS": 5}, {f"{SIZES}={each}" for each in (16, 24, 28)})
    assert "dropped" in result["warnings"][0]


def test_subbenches_share_a_score_and_a_hopeless_variant_is_spared_the_dear_state(build, runs):
    (result,) = results(build, "-R", ".*dear", *I8, "--jobs", 1)

    slow = next(trial for trial in result["trials"] if trial["config"] == {"TUNE_ITEMS": 2})
    assert len(result["times"]) == 8
    assert slow["partial"] and result["times"].keys() - slow["times"].keys() == {f"bench=extra {SIZES}=28"}
    assert [len(sizes) for who, sizes in runs() if who == "items=2"] == [7]


def test_listing_builds_nothing_and_shards_split_the_sorted_names(tmp_path):
    build = configured(tmp_path, "Ninja")

    shards = [results(build, "-l", "--num-shards", 3, "--run-shard", index) for index in range(3)]

    assert [[(each["benchmark"][10:], each["variants"]) for each in shard] for shard in shards] == [
        [("dear", 2), ("faulty", 7)],
        [("plain", 0)],
        [("reduce.sum", 6)],
    ]
    listing = "cub.bench.reduce.sum: 6 variants\n  TUNE_ITEMS ipt 1:3:1\n  TUNE_BIAS bif -1:0:1\n"
    assert suite(build, "-l", *SUM).stdout == listing
    assert not list(build.glob("bin/*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-R", "reduce"), "matches the start of no benchmark's name"),
        (("-R", "("), "not a regular expression"),
        (("-R", ".*plain"), "nothing to tune in cub.bench.plain"),
        (("--num-shards", 2, "--run-shard", 2), "must be below --num-shards"),
        ((*SUM, "-a", "Elements{io}=20"), f"Did you mean {SIZES}?"),
        ((*SUM, "-a", "T{ct}=F64"), "The choices are: I8, I32."),
        ((*SUM, "-a", f"{SIZES}=big"), "takes whole numbers"),
        ((*SUM, "-a", f"{SIZES}=1048576"), "takes exponents"),
        (("-a", f"{SIZES}=[16:28:4]"), "takes no range"),
        (("-a", "T{ct}"), "must read 'AXIS=VALUE'"),
    ],
)
def test_a_bad_flag_is_refused_with_the_way_out(build, flags, message):
    assert message in refusal(build, *flags)


def test_a_folder_that_is_no_suite_is_refused(tmp_path):
    assert "is not a folder" in refusal(tmp_path / "missing")
    assert "has no benchmarks" in refusal(tmp_path)
    written(tmp_path / "CMakeCache.txt", "")
    assert "has no cccl_meta_bench.csv" in refusal(tmp_path)


def test_a_source_folder_takes_an_undeclared_size_and_an_edited_header_makes_trials_stale(sources):
    flags = *I8, "-a", f"{SIZES}=17", "--budget", 2, "--jobs", 1

    (first,) = results(sources, *flags)
    with open(next(sources.parent.glob("site/**/nvbench.h")), "a") as header:
        header.write("// edited\n")
    (second,) = results(sources, *flags)

    assert (first["job"], first["verdict"], first["best"]) == ("reduce.sum[T{ct}=I8]", "keep_default", {})
    assert first["times"] == {f"{SIZES}=17": pytest.approx(17e-6, rel=1e-3)}
    assert first["search"].startswith("model-guided")
    assert (second["measured"], second["reused"]) == (2, 0)


def test_variants_that_an_error_line_rules_out_are_free_and_grouped_by_their_message(sources):
    source = sources / "reduce/sum.cu"
    rules = '#if TUNE_ITEMS == 1 || TUNE_ITEMS == 2\n#error "Too few"\n#elif TUNE_BIAS < 0\n#error "Negative"\n#endif\n'
    source.write_text(source.read_text() + rules)

    done = suite(sources, *I8, "--budget", 2, "--strategy", "exhaustive", "--jobs", 1)

    said = " ".join(done.stdout.split())
    assert re.search(r"5 screened 4 like ipt_1\.bif_-1: sum.cu, .* Too few\. ipt_3\.bif_-1: .* Negative\.", said)
    assert "TUNE_" not in said + done.stderr
    assert "rests on only 2 measured configs" in done.stderr


def test_priority_keeps_cccls_benchmarks_and_their_usual_types(build):
    assert [each["benchmark"] for each in results(build, "-l", "-P0")] == ["cub.bench.reduce.sum"]
    assert "-P0 keeps only" in refusal(build, "-P0", "-R", ".*dear")
    kept = [keeps_types(f"cub.bench.radix_sort.{each}", {"KeyT{ct}": "I16"}) for each in ("keys", "pairs")]
    assert kept == [True, False]


def test_a_base_that_is_up_to_date_is_not_built_again_for_the_machines_own_gpu(tmp_path):
    log = tmp_path / "compiled"
    script = f"""\
        #!/bin/sh
        echo "$@" >> "{log}"
        for word; do shift; [ "$word" = -arch=native ] || set -- "$@" "$word"; done
        exec cc "$@"
    """
    written(tmp_path / "cc", script).chmod(0o700)
    build = configured(tmp_path, "Ninja", f"-DCMAKE_C_COMPILER={tmp_path}/cc", "-DCMAKE_C_FLAGS=-arch=native")
    first = find_benchmarks(build, "cub.bench.reduce")[0].jobs({})[0].kernel
    log.write_text("")

    again = find_benchmarks(build, "cub.bench.reduce")[0].jobs({})[0].kernel

    assert (again.base.code, log.read_text()) == (first.base.code, "--version\n")
    assert again.build_limit_s(None) == first.build_limit_s(None) == 600  # a quick base does not cut variants short


def test_a_source_that_is_broken_or_edited_in_mid_run_is_named(sources):
    source = sources / "reduce/sum.cu"
    inputs = BuildInputs(*(SourceFolder(sources).recipe("reduce.sum", kind) for kind in ("variant", "base")))
    source.write_text(source.read_text() + "#error broken\n")
    os.utime(source, (1, 1))

    with pytest.raises(ValueError, match=r"sum\.cu changed during the tuning"):
        inputs.refuse_if_edited()
    assert "reduce.sum: base does not build" in refusal(sources)
    source.write_text("\n// %RANGE% TUNE_ITEMS ipt 1:3\n")
    assert f"{source}, line 2: a range must read" in refusal(sources, "-l")


def test_a_base_whose_source_is_edited_while_it_builds_is_not_cached(sources):
    nvcc = Path(os.environ["CUDACXX"])
    edit = f'case "$*" in *" -o "*) echo >> "{sources}/reduce/sum.cu";; esac\nexec cc'
    nvcc.write_text(nvcc.read_text().replace("exec cc", edit))

    with pytest.raises(ValueError, match=r"sum\.cu changed during the tuning"):
        _ = find_benchmarks(sources)[0].base


def test_the_example_has_sixty_variants():
    assert [(each["benchmark"], each["variants"]) for each in results(EXAMPLES / "suite", "-l")] == [("scan", 60)]


@pytest.mark.gpu
def test_real_nvbench_times_variants_and_survives_a_cuda_error():
    if not shutil.which("nvcc") or not list(metadata.distributions(name="cuda-bench")):
        pytest.skip("needs nvcc and cuda-bench")

    (result,) = results(KERNELS / "nvbench", "-a", "T{ct}=I32")

    trials = {trial["config"].get("TUNE_TIMES", 1): trial for trial in result["trials"]}
    assert [trials[times]["status"] for times in (1, 2, 3, 4)] == ["ok", "ok", "ok", "build_failed"], trials
    assert trials[5]["status"] in ("launch_failed", "crashed")
    assert [trials[times]["score"] for times in (2, 3)] == pytest.approx([1 / 2, 1 / 3], rel=0.1)
    assert result["times"]["Nanoseconds{io}[pow2]=18"] == pytest.approx(2**18 * 1e-9, rel=0.1)
    assert (result["job"], result["verdict"], result["best"]) == ("wait[T{ct}=I32]", "keep_default", {})

"""T4 results and Kernel Tuner caches, as they are found in the wild."""

import gzip
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stores import run

import truetune as tt
from truetune.formats.records import read_records
from truetune.stats.summary import summarize

TIMES = {1: 4.0, 2: "CompilationFailedConfig", 3: 1.5, 4: 2.0}
ENTRIES = [
    f'"{x}": {json.dumps({"x": x, "time": time, "note": "µ}"}, ensure_ascii=False)}' for x, time in TIMES.items()
]
HEAD = '{\n"device_name": "D",\n"kernel_name": "k",\n"tune_params_keys": ["x"],\n"cache": {\n'
CACHE = HEAD + ",\n".join(ENTRIES) + "}\n}"


def t4_result(x, time, unit=""):
    return {
        "configuration": {"x": x},
        "times": {},
        "invalidity": "compile" if isinstance(time, str) else "correct",
        "measurements": [{"name": "power", "value": 9}, {"name": "time", "value": time, "unit": unit}],
    }


T4 = json.dumps({"results": [t4_result(*each) for each in TIMES.items()]}, indent=1)


def result_of(folder, data):
    (path := folder / "results").write_bytes(data.encode() if isinstance(data, str) else data)
    before = path.read_bytes()
    (record,) = read_records(path)
    assert path.read_bytes() == before
    return summarize(record)


@pytest.mark.parametrize("kind", ["cache", "t4"])
def test_real_files_give_their_known_counts_and_best(shared, kind):
    result = summarize(*read_records(shared / "peer-files" / f"convolution_milo-A100.{kind}.json"))

    assert Counter(trial.status for trial in result.trials) == {"ok": 135, "build_failed": 6, "launch_failed": 7}
    assert result.times[""] == pytest.approx(0.791648e-3)
    assert (result.verdict, result.verified, result.interval) == ("unconfirmed", "none", None)


def test_a_recorded_space_is_read_through_the_same_door(shared):
    result = summarize(*read_records(shared / "spaces" / "convolution_milo-A100.csv.gz"))

    assert (len(result.trials), result.times[""]) == (4362, pytest.approx(0.5536e-3, rel=1e-3))


@pytest.mark.parametrize("text", [CACHE, T4], ids=["cache", "t4"])
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('"name": "time"', '"name": " Time "').encode(),
    ],
)
def test_how_a_file_was_saved_changes_nothing(tmp_path, text, save):
    result = result_of(tmp_path, save(text))

    assert (result.best, result.times) == ({"x": 3}, {"": 0.0015})
    assert [trial.status for trial in result.trials] == ["ok", "build_failed", "ok", "ok"]


def test_a_cache_cut_at_any_byte_gives_its_whole_entries(tmp_path):
    data = CACHE.encode()
    for end in range(len(HEAD) - 1, len(data)):
        result = result_of(tmp_path, data[:end])

        assert len(result.trials) == sum(entry.encode() in data[:end] for entry in ENTRIES)
        assert any("cut off" in warning for warning in result.warnings)


def test_a_cut_off_gzip_of_t4_gives_its_first_results(tmp_path):
    text = json.dumps({"results": [t4_result(x, x + 1.0) for x in range(500)]})

    result = result_of(tmp_path, gzip.compress(text.encode())[:-500])

    assert 100 < len(result.trials) < 500
    assert [trial.config["x"] for trial in result.trials] == list(range(len(result.trials)))


@pytest.mark.parametrize("text", [CACHE, CACHE[:-20], T4], ids=["cache", "cut", "t4"])
def test_replay_searches_them_too(tmp_path, text):
    (tmp_path / "k.gz").write_bytes(gzip.compress(text.encode()))

    done = run("replay", tmp_path / "k.gz", "--json")

    assert json.loads(done.stdout).items() >= {"best": {"x": 3}, "times": {"": 0.0015}}.items()
    assert ("cut off" in done.stderr) == (text not in (CACHE, T4))


def test_t4_units_are_honoured_and_repeats_are_averaged(tmp_path):
    results = [t4_result(1, 3000.0), t4_result(2, 0.001, "s"), t4_result(1, 5000.0)]

    result = result_of(tmp_path, json.dumps({"metadata": {"timeunit": "Microseconds"}, "results": results}))

    assert [trial.times[""] for trial in result.trials] == pytest.approx([0.004, 0.001])


def test_a_newer_cache_marks_failures_apart_from_the_time(tmp_path):
    result = result_of(tmp_path, CACHE.replace('"time": 1.5', '"time": 1.5, "__error__": "RuntimeFailedConfig"'))

    assert (result.best, result.trials[2].status) == ({"x": 4}, "launch_failed")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CACHE.replace("1.5", "1.5.5"), "not JSON.*line 8"),
        (CACHE.replace("1.5", "-1.5"), 'the entry "3".*positive'),
        (CACHE.replace("1.5", '"1,5"'), 'the entry "3".*"1,5"'),
        (CACHE.replace('"x": 3,', ""), "no value for x"),
        (HEAD[:30], "cut off"),
        (T4.replace('"compile"', '"compiled"'), "result 2.*Did you mean compile"),
        (T4.replace('"unit": ""', '"unit": "cycles"'), "not a unit of time"),
        ('{"ConfigurationSpace": {}}', "truetune tune"),
        ('{"results": ' + "[" * 100_000, "nests too deeply"),
    ],
    ids=range(9),
)
def test_a_damaged_file_is_refused_with_its_cause(tmp_path, text, said):
    with pytest.raises(tt.InputError, match=f"results: .*{said}"):
        result_of(tmp_path, text)


@given(st.sampled_from([CACHE, T4]), st.randoms(), st.sampled_from([None, True, "", [], [[]], {}, -1, 10**400, 1e999]))
def test_any_member_of_a_wrong_kind_is_read_or_refused(tmp_path_factory, text, random, value):
    parent = document = json.loads(text)
    while True:
        key = random.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (parent[key] and isinstance(parent[key], dict | list)) or random.random() < 0.15:
            break
        parent = parent[key]
    parent[key] = value

    try:
        result = result_of(tmp_path_factory.getbasetemp(), json.dumps(document))
    except tt.InputError as error:
        assert "results: " in str(error)
    else:
        json.dumps(result.to_dict(), allow_nan=False)


@pytest.mark.parametrize("kind", ["cache", "t4"])
def test_whole_numbers_that_were_saved_as_floats_are_integers_unless_their_parameter_has_fractions(tmp_path, kind):
    configs = [{"x": 16.0, "gain": 1.0}, {"x": 32, "gain": 0.5}]
    cache = {str(each): each | {"time": 1} for each in configs}
    results = [t4_result(0, 1) | {"configuration": each, "workload": {"n": 8.0}} for each in configs]
    document = {"results": results} if kind == "t4" else {"tune_params": {"x": [16.0], "gain": []}, "cache": cache}
    (path := tmp_path / "a.json").write_text(json.dumps(document))

    (record,) = read_records(path)

    assert [trial.config.label for trial in record.trials] == ["x=16 gain=1.0", "x=32 gain=0.5"]
    assert repr(record.info.parameters["x"]) == "[16, 32]"
    assert list(record.info.workloads) == ["n=8" if kind == "t4" else ""]

"""Reading definitions, workloads, solutions and tasks. Whatever a file holds gives a value or an `InputError`."""

import copy
import json
import zlib
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from problem_files import DEFINITION, TASK, in_a_trace, solution, workload, write_json, write_task

from truetune.core.errors import InputError
from truetune.formats.problems.definition import definition_from, read_definition
from truetune.formats.problems.gpu_mode import read_task, task_from
from truetune.formats.problems.solution import read_solution, solution_from
from truetune.formats.problems.workloads import ErrorLimits, Project, read_workloads, workload_from

AFFINE = definition_from(DEFINITION)
NOWHERE = Path("/nowhere")
TOLERANCE = {"max_atol": 0.5, "max_rtol": 0, "required_matched_ratio": 1, "max_error_cap": 2}
IN_CUDA = solution({"a.cu": "//", "b.h": "//", "lib/c.cpp": "//"}, "a.cu::run", languages=["cuda_cpp"])
TEXTS = st.sampled_from(["", "rows", "x", "var", "expr", "custom", "..", "a::b", "\0", "\ud800", "9" * 5000, "1/0"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS | st.just(10**400),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=3,
)


def paths_in(value, path=()):
    steps = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [path, *(each for step in steps for each in paths_in(value[step], (*path, step)))]


def changed(document, path, value):
    """Return a copy with another value at a path, or with none if that is `...`."""
    if not path:
        return value
    parent = copied = copy.deepcopy(document)
    for step in path[:-1]:
        parent = parent[step]
    if value is ...:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return copied


def damaged(document, value):
    """Yield the document with the value in each of its places in turn."""
    return (changed(document, path, value) for path in paths_in(document))


@given(VALUES | st.just(...))
def test_a_damaged_definition_is_refused_or_gives_whole_shapes(value):
    for document in damaged(DEFINITION, value):
        with suppress(InputError):
            definition = definition_from(document)
            axes = definition.axes(dict.fromkeys(definition.variables, 3))
            extents = [each for tensor in definition.inputs.values() for each in tensor.extents(axes)]
            assert all(type(each) is int and each >= 0 for each in extents)


@given(VALUES | st.just(...))
def test_a_damaged_workload_is_refused_or_has_usable_limits(value):
    for document in damaged(in_a_trace(workload(tolerance=TOLERANCE)), value):
        with suppress(InputError):
            limits = workload_from(document, AFFINE, NOWHERE).limits
            assert min(float(limits.atol), float(limits.rtol)) >= 0 and 0 <= limits.matched_share <= 1


@given(VALUES | st.just(...))
def test_a_damaged_solution_is_refused_or_has_its_entry_point(value):
    for document in damaged(changed(IN_CUDA, ("spec", "compile_options"), {"cflags": ["-O2"]}), value):
        with suppress(InputError):
            found = solution_from(document, NOWHERE)
            assert found.entry_file in found.sources


@given(value=VALUES | st.just(...))
def test_a_damaged_task_is_refused_or_has_a_case(tmp_path_factory, value):
    path = write_task(tmp_path_factory.getbasetemp())
    for document in damaged(pytest.importorskip("yaml").safe_load(TASK), value):
        with suppress(InputError):
            task = task_from(document, path.parent)
            assert task.tests or task.benchmarks


@given(st.lists(st.sampled_from(["..", ".", "", "a", "~", "b\\..", "k.py", " "]), max_size=4).map("/".join))
def test_a_source_stays_inside_its_folder(path):
    with suppress(InputError):
        found = solution_from(solution({"kernel.py": "", path: "x"}), NOWHERE)
        assert all(NOWHERE in (NOWHERE / each).resolve().parents for each in found.sources)


@given(st.integers(0, 500), st.integers(1, 9), st.integers(0, 9))
def test_an_axis_is_computed_as_python_would(rows, a, b):
    document = changed(DEFINITION, ("axes", "width", "expression"), f"(rows + {b}) // {a} * {a} + half ** 2 / 50")

    assert definition_from(document).axes({"rows": rows})["width"] == (rows + b) // a * a + 200


@pytest.mark.parametrize(
    ("path", "value", "said"),
    [
        (("layout",), "NHWC", "the definition has layout, which is not supported"),
        (("inputs", "x", "strides"), [1, 1], "the input x has strides, which is not supported"),
        (("inputs", "x", "dtype"), "float128", 'dtype in the input x is "float128", which is not supported'),
        (("inputs", "x", "shape", 0), "row", 'the shape of the input x has "row", which is not an axis. Did you mean'),
        (("inputs", "x", "shape"), ..., "the input x has no shape"),
        (("axes", "rows", "value"), 3, "the axis rows has value, which an axis of type var does not take"),
        (("axes", "width", "expression"), "open('made', 'w')", "which an expression may not"),
        (("axes", "width", "expression"), "width + 1", "the axis width uses width, which is not set before it"),
        (("reference",), "def run(:", "line 1 of the reference"),
        (("reference",), "def run(bias, x, scale): ...", "the inputs are passed in the order x, bias, scale"),
        (("custom_inputs_entrypoint",), "make", "the reference defines no function make"),
    ],
)
def test_a_fault_in_a_definition_is_named_with_its_file(tmp_path, path, value, said):
    with pytest.raises(InputError, match=r"d\.json: ") as caught:
        read_definition(write_json(tmp_path / "d.json", changed(DEFINITION, path, value)))

    assert said in str(caught.value)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (workload(900), "the axes break the constraint rows <= 4 * width"),
        (workload(axes={}), "the axis rows has no value"),
        (workload(axes={"rows": 1, "half": 7}), "the axis half is 7, but the definition makes it 100"),
        (workload(inputs={"x": {"type": "zeros"}}), 'type in the input x is "zeros", which is not supported'),
        (workload(inputs={"x": {"type": "random", "value": 1}}), "the input x has value, which is not supported"),
        (workload(inputs={"x": {"type": "custom"}}), "the definition has no custom_inputs_entrypoint"),
        (workload(inputs={"x": {"type": "safetensors", "path": "b/x", "tensor_key": "x"}}), "b/x was not found"),
        (workload(tolerance={"required_match_ratio": 1}), "Did you mean required_matched_ratio?"),
        (workload(uuid="rows-1"), "another workload has the uuid rows-1"),
        (in_a_trace(workload()) | {"definition": "other"}, "it is a workload of other, not of affine"),
    ],
)
def test_a_fault_in_a_workload_is_named_with_its_line(tmp_path, line, said):
    with pytest.raises(InputError, match=r"w\.jsonl: line 2: ") as caught:
        read_workloads(write_json(tmp_path / "w.jsonl", workload(1), line), AFFINE)

    assert said in str(caught.value)


def test_each_project_has_its_own_default_tolerance():
    moe, sampling = (definition_from(DEFINITION | {"op_type": each}) for each in ("moe", "sampling"))
    traced = in_a_trace(workload())

    assert workload_from(workload(), AFFINE, NOWHERE).limits == ErrorLimits(0.01, 0.01, 0.99)
    assert workload_from(workload(tolerance=TOLERANCE), AFFINE, NOWHERE).limits == ErrorLimits(0.5, 0, 1, 2)
    assert workload_from(traced, AFFINE, NOWHERE).limits == ErrorLimits(0.01, 0.01, 1.0)
    assert workload_from(traced, moe, NOWHERE).limits == ErrorLimits(0.01, 0.01, 0.95)
    with pytest.raises(InputError, match="the op_type sampling is not supported"):
        workload_from(traced, sampling, NOWHERE)


def test_workloads_may_be_saved_by_windows_and_repeated_in_traces(tmp_path):
    lines = [json.dumps(in_a_trace(workload(rows))) for rows in (1, 2, 1)]
    (path := tmp_path / "w.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-16"))

    found = read_workloads(path, AFFINE)

    assert [(each.axes["rows"], each.project) for each in found] == [(1, Project.FLASHINFER), (2, Project.FLASHINFER)]


@pytest.mark.parametrize(
    ("path", "value", "said"),
    [
        (("sources", 1, "path"), "../b.h", 'path in source 2 is "../b.h". It must be a file\'s path inside its folder'),
        (("sources", 1, "path"), "/b.h", 'path in source 2 is "/b.h"'),
        (("sources", 1, "path"), "./lib", "the sources name lib twice"),
        (("sources", 1), {"path": "link.h"}, "the source link.h is a link that leads out of"),
        (("spec", "entry_point"), "../a.cu::run", "entry_point names ../a.cu, which is not among the sources"),
        (("spec", "languages"), ["rust"], 'the language "rust" is not supported'),
        (("spec", "languages"), ["triton", "cublas"], "mix Python and C++"),
        (("spec", "binding"), "nanobind", 'binding in the spec is "nanobind", which is not supported'),
        (("spec", "build_commands"), ["make"], "the spec has build_commands, which is not supported"),
    ],
)
def test_a_fault_in_a_solution_is_named(tmp_path, path, value, said):
    file = write_json(tmp_path / "in/s.json", changed(IN_CUDA, path, value))
    (tmp_path / "outside.h").write_text("//")
    (tmp_path / "in/link.h").symlink_to(tmp_path / "outside.h")

    with pytest.raises(InputError, match=r"s\.json: ") as caught:
        read_solution(file)

    assert said in str(caught.value)


def test_a_source_without_content_is_read_from_beside_the_solution(tmp_path):
    (tmp_path / "b.h").write_text("int b;")

    found = read_solution(write_json(tmp_path / "s.json", changed(IN_CUDA, ("sources", 1, "content"), ...)))

    assert found.sources["b.h"] == "int b;"


def test_a_solution_is_built_with_its_projects_sources_and_flags():
    with_options = changed(IN_CUDA, ("spec", "compile_options"), {"ld_flags": ["-lcudnn"]})
    of_flashinfer = solution({"a.cu": "//", "lib/c.cpp": "//"}, "a.cu::run", language="cuda")

    plain, optioned, flashinfer = (solution_from(e, NOWHERE).build for e in (IN_CUDA, with_options, of_flashinfer))

    assert (plain.binding, plain.units, plain.cuda_cflags, plain.ld_flags) == ("torch", ("a.cu",), (), ("-lcuda",))
    assert (optioned.cuda_cflags, optioned.ld_flags) == (("-O3", "--use_fast_math"), ("-lcudnn",))
    assert (flashinfer.binding, flashinfer.units) == ("tvm-ffi", ("a.cu", "lib/c.cpp"))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("test_timeout: 180", "multi_gpu: true", "the task has multi_gpu, which is not supported"),
        ("test_timeout", "warmups", "the task has warmups, which is not supported"),
        ('"py"', '"cu"', 'lang in the task is "cu", which is not supported'),
        ('"checks.py"', '"../checks.py"', "name in file 2"),
        ("../common.py", "gone.py", "gone.py, which is not a file"),
        ('{"size": 37, "seed": 5}', "&a [1]\n  - *a", "it uses an alias"),
        ('{"size": 37, "seed": 5}', "!!python/name:os.getcwd", "it is not YAML"),
        ("lang:", "\tlang:", "(line 6)"),
    ],
)
def test_a_fault_in_a_task_is_named(tmp_path, old, new, said):
    pytest.importorskip("yaml")

    with pytest.raises(InputError, match=r"task\.yml: ") as caught:
        read_task(write_task(tmp_path, TASK.replace(old, new)))

    assert said in str(caught.value)


def test_a_gzipped_file_of_workloads_that_is_cut_off_is_refused(tmp_path):
    packer = zlib.compressobj(wbits=31)
    start = packer.compress(json.dumps(workload()).encode() + b"\n") + packer.flush(zlib.Z_FULL_FLUSH)
    (tmp_path / "w.jsonl.gz").write_bytes(start)

    with pytest.raises(InputError, match="cut off"):
        read_workloads(tmp_path / "w.jsonl.gz", AFFINE)


@pytest.mark.parametrize("value", ["{2024-01-02: 1}", "!!bool 2", "!!timestamp x"])
def test_yaml_that_json_has_no_form_for_is_refused(tmp_path, value):
    pytest.importorskip("yaml")

    with pytest.raises(InputError):
        read_task(write_task(tmp_path, TASK.replace("37", value)))

"""The examples in the manual run, and its links lead somewhere."""

import inspect
import os
import re
import signal
import subprocess
import sys
import threading
from operator import attrgetter
from pathlib import Path

import pytest
import typer
from jobs import KERNELS, doubling
from stores import add_job, run

import truetune as tt
from truetune.cli import app
from truetune.core.errors import MissingExtraError
from truetune.core.trial import Status
from truetune.space.ranges import parse_ranges, variant_name

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = sorted((ROOT / "docs/guide").glob("*.md"))
IN_DOCS = [str(page.relative_to(ROOT / "docs")) for page in PAGES[1:]]
NAMED_BLOCK = re.compile(r"```\w+\n(?:#|//|!) (\w+\.\w+)\n(.*?)```", re.DOTALL)
PROGRAMS = 'python() { "$0" "$@"; }; truetune() { "$0" -m truetune "$@"; }; pytest() { "$0" -m pytest "$@"; }; '


def name_of(page):
    return str(page.relative_to(ROOT))


def commands_of(page):
    """Return each command of a page's console blocks, with the output that is shown for it."""
    blocks = re.findall(r"(?s)```console\n(.*?)```", page.read_text())
    return [each.split("\n", 1) for block in blocks for each in re.split(r"(?m)^\$ ", block)[1:]]


STEADY = [
    r"^exit \d",
    r"^\d+ (?:wrong|unwritten|screened|passed)",
    r"^verified +[\w ]+",
    r"^\w+ for sm_\d+: \d+ configs",
    r"wrong: it returns .*? is expected",
    r"wrong: on n=\d+, [\d,]+ of [\d,]+ elements of output differ",
    r"(?<= )agreement$",
    r"^True$",
]


def steady_parts(output):
    """Return what does not depend on timing, such as exit statuses, wrong configs, and what was verified."""
    return re.findall("|".join(STEADY), output, re.MULTILINE)


def write_files(page, folder):
    for name, contents in NAMED_BLOCK.findall(page.read_text()):
        (folder / name).write_text(contents)


def run_page(page, folder, only=""):
    """Run a page's commands, and return the parts of their output that were compared with the page's."""
    if "import triton" in page.read_text():
        pytest.importorskip("torch"), pytest.importorskip("triton")
    write_files(page, folder)
    # `truetune capture -- python step.py` seeks `python` on the PATH.
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    compared = []
    for line, shown in (each for each in commands_of(page) if only in each[0]):
        command = ["bash", "-c", PROGRAMS + line, sys.executable]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert set(steady_parts(shown)) <= set(steady_parts(done.stdout)), done.stdout
        compared += steady_parts(shown)
    return compared


def as_parameter(page):
    return pytest.param(page, marks=[pytest.mark.long] if page.name == "audit.md" else [])  # it runs torch.compile


@pytest.mark.parametrize("page", [as_parameter(page) for page in PAGES if commands_of(page)], ids=name_of)
def test_a_pages_files_and_commands_work(page, tmp_path):
    compared = run_page(page, tmp_path, only="--dry-run" if page.name == "cuda-kernel.md" else "")

    assert compared or page not in GUIDES, "a guide must show some output that can be compared"


def test_each_guide_without_commands_has_a_test_of_its_own():
    assert [page.name for page in GUIDES if not commands_of(page)] == ["troubleshooting.md", "watch.md"]


@pytest.mark.gpu
def test_the_cuda_guide_works_on_a_gpu(tmp_path):
    run_page(ROOT / "docs/guide/cuda-kernel.md", tmp_path)


def test_the_watch_guide_shows_what_a_save_prints(tmp_path):
    page, fast = ROOT / "docs/guide/watch.md", tmp_path / "fast.py"
    write_files(page, tmp_path)
    line, shown = fragments("guide/watch.md", "text")[0].removeprefix("$ ").split("\n", 1)
    command = [sys.executable, "-m", *line.split()]

    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as watch:
        patience = threading.Timer(120, watch.kill)
        patience.start()
        try:
            watching = next(each for each in watch.stdout if each.startswith("Watching"))
            fast.write_text(fast.read_text().replace("axis=1", "axis=1, keepdims=True"))
            verdict = next(each for each in watch.stdout if each.startswith("v2"))
        finally:
            watch.send_signal(signal.SIGINT)
            watch.communicate()
            patience.cancel()

    assert watching in shown
    assert steady_parts(verdict) == steady_parts(shown) != []


def fragments(page, language):
    """Return the page's blocks in a language, but for whole files."""
    text = NAMED_BLOCK.sub("", (ROOT / "docs" / page).read_text())
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


def names_after(page, **given):
    """Run a page's Python fragments in order, with the names that its prose takes as given."""
    names = {"tt": tt, **given}
    for code in fragments(page, "python"):
        exec(code, names)
    return names


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def kernel():
    return tt.CKernel(KERNELS / "wait.c", "twice", flags=["-DMICROS=TILE"])


def arguments(n=64):
    return doubling(n)


def command_fragments(folder):
    (folder / "blur.c").write_text('#include <stdio.h>\nint main() { fprintf(stderr, "took %d ms", 128 / TILE); }')
    result = tt.tune(names_after("command.md")["job"], budget=1)
    assert list(result.times.values()) == pytest.approx([0.008, 0.008])


def resources_fragments(folder):
    names = names_after("resources.md")
    needs, pairs = names["footprint"](names["operations"], 256), names["plan"](names["operations"], "9.0").pairs
    (code,) = fragments("resources.md", "python")
    assert f"items={needs.items}, separate_bytes={needs.separate_bytes}, reused_bytes={needs.reused_bytes}" in code
    assert f"[{pairs[0]}, {pairs[1]}, ..., {pairs[-1]}]" in code
    assert f"# {names['tight'].fits}, {names['tight'].splits}" in code


def search_fragments(folder):
    names = names_after("search.md", job=tt.Job(kernel(), tt.Space({"TILE": [1, 2]}), arguments=arguments))
    assert (names["space"].size, names["result"].search) == (20, "largest tiles first")
    (folder / "k-d.csv").write_text(fragments("search.md", "text")[0])
    assert "1 build_failed" in run("replay", "k-d.csv").stdout


def shipping_fragments(folder):
    db = add_job(folder / "t.db", [({"TILE": 8}, [2.0]), ({"TILE": 64}, [1.0])], [{"n": 4096}], "gemm", arch="9.0")
    run("export", db, "-o", "picks.h"), run("export", db, "-o", "picks.py")
    include, body = fragments("shipping.md", "c")[0].split("\n", 1)
    (folder / "main.c").write_text(f"{include}\nint main(void) {{ int n = 4096; {body} return tile; }}")
    subprocess.run(["cc", "main.c", "-o", "main"], check=True)
    assert subprocess.run(["./main"]).returncode == 64
    assert names_after("shipping.md")["picks"].pick(arch=90, n=4096) == {"TILE": 64}


def suite_fragments(folder):
    ranges = parse_ranges(fragments("suite.md", "cpp")[0], "suite.md")
    name = variant_name(
        {ranges[0].macro: ranges[0].values[1], ranges[1].macro: ranges[1].values[2]},
        {each.macro: each.short for each in ranges},
    )
    assert name == "tpb_256.ipt_9"


def test_the_readmes_job_builds_with_the_guides_kernel(folder):
    write_files(ROOT / "docs/guide/cuda-kernel.md", folder)
    (folder / "job.py").write_text((folder / "job.py").read_text() + fragments("../README.md", "python")[0])

    assert "12 configs" in run("tune", "job.py", "--dry-run", "--arch", "sm_90").stdout


def workloads_fragments(folder):
    names = names_after("workloads.md", kernel=kernel(), space=tt.Space({"TILE": [1]}), arguments=arguments)
    assert len(names["job"].workloads) == 6


@pytest.mark.parametrize("page", [each for each in IN_DOCS if fragments(each, "(?:python|c|cpp|cuda)")])
def test_a_pages_fragments_of_code_run(page, folder):
    """A page whose fragments need names or files has a function above, named for it."""
    if setting := globals().get(page.replace(".md", "_fragments")):
        setting(folder)
        return
    assert not fragments(page, "(?:c|cpp|cuda)"), "only Python runs without a function of its own"
    if re.search(r"torch|triton", "".join(fragments(page, "python"))):
        pytest.importorskip("torch"), pytest.importorskip("triton")
    names_after(page)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_flag_that_follows_a_command_exists(page):
    commands = typer.main.get_command(app).commands
    for name, rest in re.findall(r"(?m)(?:^|`|\$ |^    )truetune ([a-z]+)\b([^`#\n]*)", page.read_text()):
        flags = set(re.findall(r"[ \[](--?[a-zA-Z][\w-]*)", rest))
        assert not flags or flags <= {flag for each in commands[name].params for flag in each.opts}, name + rest


def test_the_reference_has_every_public_name_with_its_signature():
    page = " ".join((ROOT / "docs/api.md").read_text().split())
    assert [name for name in dir(tt) if name[0] != "_" and not re.search(rf"tt\.{name}\b", page)] == []

    for name, shown in re.findall(r"tt\.([\w.]+)(\(.*?\))(?= tt\.| ```)", page):
        try:
            parameters = inspect.signature(attrgetter(name)(tt)).parameters.values()
        except MissingExtraError:  # such as Triton's, which CI has
            continue
        real = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        assert shown == str(real).replace("'", '"'), name


def test_the_advice_covers_every_status_and_quotes_real_warnings():
    page = (ROOT / "docs/guide/troubleshooting.md").read_text()
    source = "".join(each.read_text() for each in (ROOT / "src").rglob("*.py"))
    quoted = [each for cell in re.findall(r'(?m)^\| (".*?) \|', page) for each in re.findall(r'"(.*?)"', cell)]

    assert [status for status in Status if f"| `{status.value}` |" not in page] == []
    assert quoted and [each for each in quoted if each not in source] == []


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).replace(" ", "-").lower()
        for title in re.findall(r"(?m)^#+ (.*)", page.read_text())
    }


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"

"""A C build follows what the compiler and the linker read, so a binary is never stale."""

import subprocess
import sys
from pathlib import Path

import pytest
from in_process import backend_of, called_here
from jobs import KERNELS, doubling_job, statuses, written

import truetune as tt
from truetune.toolchain.host_compiler import Compiler

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses the options of GNU's tools")

# It is right only while FACTOR is 2.
BODY = "\nvoid k(float *y, const float *x, int n) { for (int i = V; i < n; i++) y[i] = FACTOR * x[i]; }"
LINKED = "float linked(void);\n#define FACTOR linked()"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    return written(Path(name).absolute(), text)


def job(head="", **kernel):
    return doubling_job(tt.CKernel(write("project/k.c", head + BODY), "k", **kernel), {"V": [0]})


def status(head="", **kernel):
    """Tune with the same store and build cache each time."""
    (trial,) = tt.tune(job(head, **kernel), db="t.db").trials
    return trial.status


def backend(head="#define FACTOR 2", **kernel):
    return backend_of(job(head, **kernel))


def make_library(command, factor):
    write("f.c", f"float linked(void) {{ return {factor}; }}")
    subprocess.run(f"rm -rf path lib*; mkdir path; cc -fPIC -c f.c && {command}", shell=True, check=True)


def script(name, text):
    (path := write(name, f"#!/bin/sh\n{text}\n")).chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("build", "flags"),
    [
        pytest.param("ar rc path/libf.a f.o", "-lf", id="on_LIBRARY_PATH"),
        pytest.param("ar rcT path/libf.a f.o", "-lf", id="thin_archive"),
        pytest.param("ar rc libf.a f.o", "-Wl,--whole-archive,{}/libf.a,--no-whole-archive", id="inside_Wl"),
        pytest.param('echo "INPUT($PWD/f.o)" > path/libf.so', "-lf", id="through_a_linker_script"),
    ],
)
def test_a_change_to_a_static_library_is_seen(tmp_path, monkeypatch, build, flags):
    monkeypatch.setenv("LIBRARY_PATH", str(tmp_path / "path"))
    fingerprints = set()

    for factor in (2, 3):
        make_library(build, factor)
        linking = job(LINKED, flags=flags.format(tmp_path))
        fingerprints.add(backend_of(linking).fingerprint())
        assert called_here(linking, [1]) == [[factor]]

    assert len(fingerprints) == 2


@pytest.mark.parametrize(
    ("build", "flags"),
    [
        pytest.param("cc -shared f.o -o path/libf.so", "-lf", id="on_LIBRARY_PATH"),
        pytest.param("cc -shared f.o -o libf.so.1", "{}/libf.so.1", id="versioned"),
    ],
)
def test_a_change_to_a_shared_library_is_seen(tmp_path, monkeypatch, build, flags):
    monkeypatch.setenv("LIBRARY_PATH", str(tmp_path / "path"))

    def status_with(factor):
        make_library(build, factor)
        return status(LINKED, flags=flags.format(tmp_path))

    assert [status_with(2), status_with(3)] == ["ok", "wrong"]


def test_a_change_to_a_file_of_flags_that_another_names_is_seen():
    def status_with(factor):
        inner = write("inner", f"-DFACTOR={factor}")
        return status(flags=[f"@{write('outer', f'-O2 @{inner}')}"])

    assert [status_with(2), status_with(3)] == ["ok", "wrong"]


@pytest.mark.parametrize("variable", ["CPATH", "C_INCLUDE_PATH"])
def test_a_change_to_the_order_of_a_search_path_is_seen(monkeypatch, variable):
    two, three = (write(f"{factor}/f.h", f"#define FACTOR {factor}").parent for factor in (2, 3))

    def status_with(path):
        monkeypatch.setenv(variable, path)
        return status("#include <f.h>")

    assert [status_with(f"{two}:{three}"), status_with(f"{three}:{two}")] == ["ok", "wrong"]


def test_a_change_to_a_header_that_only_a_wrapper_knows_is_seen(tmp_path):
    compiler = script("cc.sh", f'exec cc -I{tmp_path}/hidden "$@"')

    def status_with(factor):
        write("hidden/f.h", f"#define FACTOR {factor}")
        return status("#include <f.h>", compiler=compiler)

    assert [status_with(2), status_with(3)] == ["ok", "wrong"]


def test_a_change_to_a_file_that_the_assembler_reads_is_seen(tmp_path):
    head = f'__asm__(".data; digit: .incbin \\"{tmp_path}/digit\\"; .text");\nextern char digit[];\n'

    def status_with(digit):
        write("digit", digit)
        return status(head + "#define FACTOR (digit[0] - '0')")

    assert [status_with("2"), status_with("3")] == ["ok", "wrong"]


def test_a_change_to_what_a_wrapper_adds_is_seen(monkeypatch):
    wrapper = write("cc.sh", 'exec cc -DFACTOR=$GAIN "$@"')

    def status_with(factor):
        monkeypatch.setenv("GAIN", factor)
        return status(compiler=f"sh {wrapper}")

    assert [status_with("2"), status_with("3")] == ["ok", "wrong"]


def test_the_toolchains_hash_follows_the_compiler_and_not_the_source():
    def toolchain(option, head):
        return backend(head, compiler=script("cc.sh", f'exec cc {option} "$@"')).toolchain()

    assert toolchain("-g", "") == toolchain("-g", "// edited") != toolchain("-g1", "")


def test_the_languages_own_headers_and_libraries_add_nothing_to_the_key():
    head = "".join(f"#include <{name}.h>\n" for name in ("math", "stdio", "stdlib", "stdint", "omp", "sys/time"))

    assert backend(head, flags="-fopenmp -lm -pthread")._outside.identity() == []


def test_dots_after_a_linked_folder_lead_where_they_do_for_the_compiler():
    folder = write("library/include/all.h", '#include "../common/f.h"').parent
    write("library/common/f.h", "#define FACTOR 2")
    write("project/common/f.h", "#define FACTOR 3")
    Path("project/include").symlink_to(folder)

    assert status('#include "include/all.h"') == "ok"


def test_pragma_once_holds_for_a_header_reached_through_a_link():
    write("project/real/f.h", "#pragma once\nenum { FACTOR = 2 };")
    Path("project/link").symlink_to("real")

    assert status('#include "real/f.h"\n#include "link/f.h"') == "ok"


def test_variants_share_no_statics():
    source = """
        inline int &owner() { static int first = V; return first; }
        void k(float *y, const float *x, int n) { for (int i = 0; i < n; i++) y[i] = (2 + owner() - V) * x[i]; }"""

    result = tt.tune(doubling_job(tt.CKernel(write("k.cpp", source), "k"), {"V": [1, 2, 3]}))

    assert statuses(result, "V") == {1: "ok", 2: "ok", 3: "ok"}


@pytest.mark.parametrize(
    ("ending", "crashed"),
    [
        ("kill -KILL $$", True),
        ("exit 137", True),
        ("echo 'cc: fatal error: Killed signal terminated program cc1'; exit 1", True),
        ("echo 'cc1: out of memory allocating 65536 bytes'; exit 1", True),
        ("echo 'k.c:1:2: error: #error out of memory'; exit 1", False),
    ],
)
def test_a_killed_compiler_is_told_from_a_source_that_does_not_compile(ending, crashed):
    compiler = script("cc.sh", f'case "$*" in *variant.c*-DV=0*) {ending};; esac\nexec cc "$@"')

    (trial,) = tt.tune(job("#define FACTOR 2", compiler=compiler)).trials

    assert (trial.status, trial.detail.startswith("the compiler crashed")) == ("build_failed", crashed)


def test_only_the_end_of_a_compilers_flood_of_messages_is_kept():
    flood = 'case "$*" in *variant.c*) yes note | head -c 20000000 >&2; echo "the last" >&2; exit 1;; esac'

    log = Compiler(script("cc.sh", flood), "c").build("", []).log

    assert len(log) == 2**24 and log.endswith("the last\n")


def test_files_that_a_compiler_leaves_behind_are_removed(tmp_path, monkeypatch):
    script = '#!/bin/sh\ncase "$*" in *.c\\ *) : > "$TMPDIR/left.s";; esac\nexec cc "$@"\n'
    (compiler := written(tmp_path / "untidy", script)).chmod(0o755)
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    kernel = tt.CKernel(KERNELS / "faults.c", "twice", compiler=compiler)

    assert tt.tune(doubling_job(kernel, {"MODE": [0]})).best == {"MODE": 0}
    assert not any(temporary.iterdir())

"""Every reader takes the encodings that editors save, with or without a byte-order mark."""

import json

import pytest
from in_process import called_here
from jobs import doubling_job

import truetune as tt
from truetune.formats.files import read_json
from truetune.formats.recorded import read_recording

pytestmark = pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])

SOURCE = """// %RANGE% STEP step 1:2:1
#include "factor.h"
void k(float *y, const float *x, int n) { for (int i = 0; i < n; i += STEP) y[i] = FACTOR * x[i]; }
"""


def test_json_reads_alike(tmp_path, encoding):
    (path := tmp_path / "a.json").write_text(json.dumps({"unit": "µs"}, ensure_ascii=False), encoding)

    assert read_json(path) == ({"unit": "µs"}, False)


def test_a_recorded_space_reads_alike(tmp_path, encoding):
    (path := tmp_path / "a.csv").write_text("größe,time_ms\n4,2\n", encoding)

    ((config, outcome),) = read_recording(path).outcomes.items()

    assert (config, outcome.seconds) == ({"größe": 4}, 0.002)


def test_a_source_its_header_its_ranges_and_its_flags_read_alike(tmp_path, encoding):
    for name, text in {"k.c": SOURCE, "factor.h": "#define FACTOR TWO // µ", "flags": "-DTWO=2"}.items():
        (tmp_path / name).write_text(text, encoding)
    kernel = tt.CKernel(tmp_path / "k.c", "k", flags=[f"@{tmp_path}/flags"])

    results = called_here(doubling_job(kernel, kernel.space()), [1, 2])

    assert results == [[2, 4], [2, 0]]

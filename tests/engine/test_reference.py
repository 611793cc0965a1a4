"""Another kernel as the reference, and source from a function."""

import numpy as np
import pytest
from jobs import KERNELS, doubling, doubling_job, statuses

import truetune as tt


def generated():
    text = "void twice(float *y, float *x, int n) { for (int i = 0; i < n; i++) y[i] = 2 * x[i - i % @]; }"
    return tt.CKernel(lambda STEP: text.replace("@", str(STEP)), "twice")


def naive(mode):
    return tt.CKernel(KERNELS / "faults.c", "twice", flags=[f"-DMODE={mode}"])


def test_a_kernel_judges_generated_sources_and_its_edit_starts_the_job_over(tmp_path):
    def tuned(mode):
        arguments = doubling() | {"y": tt.InOut(np.ones(1024, np.float32))}
        job = doubling_job(generated(), {"STEP": [2, 1]}, arguments=arguments, reference=naive(mode))
        return tt.tune(job, db=tmp_path / "t.db")

    first, after_edit = tuned(0), tuned(8)

    assert (statuses(first, "STEP"), first.verified) == ({2: "wrong", 1: "ok"}, "reference")
    assert statuses(after_edit, "STEP") == {2: "wrong", 1: "wrong"}


def test_a_reference_kernel_that_fails_its_own_check_is_refused():
    job = doubling_job(generated(), {"STEP": [1]}, reference=naive(7))

    with pytest.raises(tt.InputError, match=r"the reference twice fails \(unwritten\): 512 of 1,024"):
        tt.tune(job)


def test_a_function_that_returns_no_source_is_refused():
    with pytest.raises(tt.InputError, match=r"must return text, not .* as for STEP=1"):
        tt.tune(tt.Job(tt.CKernel(lambda STEP: None, "twice"), tt.Space({"STEP": [1]}), arguments=doubling))

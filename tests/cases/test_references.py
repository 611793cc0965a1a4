"""What a Python reference leaves in its arguments."""

import numpy as np

from truetune.cases.inputs import Inputs
from truetune.cases.recipe import Maker, Recipe
from truetune.core.workload import Workload


def test_a_reference_may_fill_an_array_that_held_only_nan():
    def reference(x, out):
        out[:] = 2 * x

    arguments = {"x": np.ones(4), "out": np.full(4, np.nan)}
    inputs = Inputs(arguments, reference, None, None, None, hot=False, is_python=True, may_return=False)

    x, out = Maker(inputs).make(Recipe(Workload())).case.arrays

    assert x.expected is None and out.role.is_output and out.expected.view(np.float64).tolist() == [2] * 4

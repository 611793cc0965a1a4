"""The benchmark of wrong kernels, on the one kernel that needs no GPU."""

import json
import subprocess
import sys

from jobs import EXAMPLES


def test_no_wrong_mutant_of_the_c_matmul_passes_and_no_right_one_is_refused():
    script = EXAMPLES.parent / "benchmarks/mutants.py"

    counts = json.loads(subprocess.check_output([sys.executable, script, "matmul_c"]).splitlines()[-1])

    assert counts["wrong"] > 30
    assert (counts["passed"], counts["picked"], counts["right but called wrong"]) == (0, 0, 0)

"""What makes a decorated kernel's job a new one."""

import triton_kernels as kernels
from triton_kernels import added, tuned


def test_an_edit_to_a_helper_of_the_reference_has_every_config_judged_again(kernel_db):
    def measured(total):
        names = {}
        exec(f"def total(x, y): return {total}\ndef reference(x, y): return dict(out=total(x, y))", names)
        kernel = tuned(kernels.add, reference=names["reference"])
        assert added(kernel)
        return kernel.result.measured

    assert [measured("x + y"), measured("x + y"), measured("y + x")] == [2, 0, 2]

"""Triton kernels: in a job file, and under the decorator."""

LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")

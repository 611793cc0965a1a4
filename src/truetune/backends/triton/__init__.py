"""Triton kernels: from a job file in workers, or from a call in the user's process."""

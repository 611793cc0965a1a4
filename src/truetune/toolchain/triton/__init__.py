"""What Triton's compiler takes and gives, for any backend whose ops launch Triton kernels."""

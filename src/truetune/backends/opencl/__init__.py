"""OpenCL C kernels."""

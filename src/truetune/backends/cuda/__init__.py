"""CUDA C++ kernels, through NVRTC."""

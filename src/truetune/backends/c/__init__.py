"""C and C++ kernels, on the CPU."""

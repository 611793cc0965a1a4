"""A host function that launches CUDA kernels, built with nvcc."""

"""The driver, device memory, and the gate, flush and event timer that CUDA and Triton kernels share."""

"""NVIDIA GPUs: the driver, device memory, and a timer of events behind a gate."""

"""Annotated NVBench benchmarks, in a CCCL-style build folder or a folder of sources."""

"""Annotated NVBench benchmarks, in a CCCL-style build folder or a folder of sources.

The words are CCCL's. Base is a benchmark built with no parameters, and is the baseline. A variant is one built for a
config. A subbench is one of the benchmarks in an executable, and a state is one value for each of its runtime axes.
"""

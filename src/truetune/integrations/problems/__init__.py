"""Comparisons whose old side is a problem of SOL-ExecBench, FlashInfer or GPU MODE."""

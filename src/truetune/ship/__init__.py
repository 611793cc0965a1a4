"""Choosing configs for workloads, dispatch between them, and the exporters."""

"""Any Python function as an op."""

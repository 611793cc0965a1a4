"""A Ray cluster as a source of workers. Only `connection` may be imported where Ray is not installed."""

"""The one loop that joins a search, a backend, workers and a store."""

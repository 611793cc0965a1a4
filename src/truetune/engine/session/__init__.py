"""The workers and builds of one job, and the engine that owns them."""

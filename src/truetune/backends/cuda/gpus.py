from truetune.backends.gpus import require_gpus

__all__ = ["require_gpus"]

from truetune.workers.code_pickling import dumps

__all__ = ["dumps"]

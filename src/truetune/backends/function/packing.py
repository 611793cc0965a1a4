from truetune.workers.packed import Packed

__all__ = ["Packed"]

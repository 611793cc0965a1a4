from truetune.toolchain.host_compiler import Compiler

__all__ = ["Compiler"]

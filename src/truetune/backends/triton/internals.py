from truetune.toolchain.triton.internals import *  # noqa: F403

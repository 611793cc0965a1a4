"""Sources, flags, compilers, what a build read, and the cache of built code."""

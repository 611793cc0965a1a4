"""Where requests run: the caller's thread, threads, or killable processes."""

"""One folder for each kind of device: its memory, its timer and its health."""

"""Plain frozen data, and the protocols that join the other packages."""

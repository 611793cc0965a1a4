"""Plain data, the protocols that join the other packages, and their encodings."""

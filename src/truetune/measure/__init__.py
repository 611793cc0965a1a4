"""The one runner, which checks and times an op on a device, and the one race."""

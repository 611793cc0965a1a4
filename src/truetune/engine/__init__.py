"""The engine, which builds, checks and measures, and the stages that use it."""

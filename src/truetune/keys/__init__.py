"""All hashing: of code, cases and jobs."""

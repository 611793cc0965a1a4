"""Whatever device torch runs on: its memory, and the best timer that it has."""

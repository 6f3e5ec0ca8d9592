"""Sets of runs that end in a table: `study`, and its presets `sweep` and `compare`, which share one runner."""

"""A study's table: reading the runs, picking on validation data, ranking the methods, and writing the files."""

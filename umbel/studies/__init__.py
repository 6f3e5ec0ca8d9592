"""Studies: from one file to a paper's table."""

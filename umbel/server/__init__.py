"""The ServerApp and what it leaves behind: the run folder, checkpoints and the report."""

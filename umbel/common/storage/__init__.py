"""Files that survive a crash, and arrays that wait on disk."""

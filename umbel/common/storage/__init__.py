"""Storage helpers: files that survive a crash, and arrays that are kept on disk."""

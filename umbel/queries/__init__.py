"""The questions that a server can put to its sites. Each has both its ends in one place."""

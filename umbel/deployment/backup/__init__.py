"""Backing up a coordinator while it runs, and restoring it. docs/backup.md has the rules and their reasons."""

"""The checks of a table, each of which returns findings. docs/findings.md says what each finding means."""

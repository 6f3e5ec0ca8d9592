"""Upgrades of what earlier releases stored. The rest of Umbel knows only the newest version of each format.

Each function takes stored values and returns them in the newest format. None writes to a file: a file is replaced only
when Umbel next saves it, and a ledger or an audit log is never rewritten. docs/formats.md lists the versions.

To change a format or a default, raise the format's version and write the old meaning into old data here.
"""

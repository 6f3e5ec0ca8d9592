"""Umbel's version. The package's metadata is built from this file, and CHANGELOG.md's top heading repeats it."""

VERSION = "0.2.0"

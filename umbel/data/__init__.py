"""Readers of users' files: tables, images and text."""

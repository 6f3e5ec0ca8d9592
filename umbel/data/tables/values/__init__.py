"""Turning the cells that a file has into the numbers and categories that they stand for."""

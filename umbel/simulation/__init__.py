"""Flower Grids that play every site on one machine or on a Ray cluster."""

"""The statistics of a clinical paper, computed from sums over the sites. Nothing here sends a message."""

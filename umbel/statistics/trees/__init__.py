"""Gradient-boosted trees, grown from histograms that are summed over the sites."""

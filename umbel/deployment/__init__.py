"""Real SuperLinks and SuperNodes: their files, their processes and the runs sent to them."""

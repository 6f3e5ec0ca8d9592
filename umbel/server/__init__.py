"""The server's side of a run: the ServerApp, the loop over the rounds, and the run folder with its checkpoint."""

"""How the server's instructions reach the sites: in this process, in workers, on Ray or over Flower."""

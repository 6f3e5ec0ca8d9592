"""What the server and the sites share. Imports no other part of Umbel."""

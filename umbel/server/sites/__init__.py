"""The server's view of the sites: which have joined, which weights each one holds, and how they are asked."""

"""The server's view of the sites: who has joined, what each one holds, and how they are asked."""

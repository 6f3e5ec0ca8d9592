"""The way from a site to its coordinator: the proxy that it passes, and what is wrong when it is closed."""

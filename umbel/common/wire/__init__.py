"""What crosses between the server and a site, and the clock that both go by."""

"""The client of a server's engine, and what it shares with the server."""

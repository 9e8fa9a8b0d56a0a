"""Remembers which RPC workers the server has given up. The event loop writes it, and models' threads read it."""

# Each key is the address of a relay, which the server never uses again. The value is a sentence for the user.
reasons: dict[str, str] = {}

"""The inference engine. It runs as a child process; other programs import only `engine.protocol`."""

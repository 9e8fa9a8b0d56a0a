"""Commands, events and the client: all that the workbench knows of the engine."""

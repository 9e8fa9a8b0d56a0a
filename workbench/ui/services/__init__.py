"""The parts of the window that talk to the engine or the disk for the views."""

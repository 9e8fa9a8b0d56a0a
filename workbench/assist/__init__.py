"""What the editor knows about Python: jedi and ty, in a process of its own."""

"""What the editor knows about Python: jedi, in a process of its own."""

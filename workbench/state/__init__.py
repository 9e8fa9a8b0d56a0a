"""What the window shows and remembers, free of Qt."""

"""Shows tokens as running text, for every panel that needs it."""

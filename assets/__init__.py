"""Images that ship with the application."""

"""Kills the application and its engine at random moments, and checks what the next start finds."""

"""Holds the debugger's panels."""

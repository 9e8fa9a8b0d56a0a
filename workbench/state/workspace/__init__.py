"""Holds what the user is working on: documents, breakpoints, launch forms and settings."""

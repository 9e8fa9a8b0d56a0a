"""Widgets and dialogs that several views share."""

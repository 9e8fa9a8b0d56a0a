"""Derives from a session what the panels show: tables, curves, recipes and exports."""

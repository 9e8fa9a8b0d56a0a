"""What the panels derive from a session: tables, curves, recipes and exports."""

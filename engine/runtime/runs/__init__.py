"""A run and its parts, and the manager that starts and ends runs."""

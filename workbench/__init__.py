"""Pie Workbench: the command line and the window."""

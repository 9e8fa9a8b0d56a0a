"""The window: one module or package per panel."""

"""The window's debugger, which steps a run forwards and backwards and shows its place in the editor."""

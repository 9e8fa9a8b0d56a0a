"""The debugger's panels."""

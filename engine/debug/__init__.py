"""Debugs runs with breakpoints, stepping and replay."""

"""Breakpoints, stepping and replay."""

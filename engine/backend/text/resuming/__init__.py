"""Renders a growing conversation without running the template's loops over its old messages again.

A template is a program, and a new message may change what it writes for any earlier one. So nothing here
guesses from samples. An iteration is skipped only if all that it read in the last rendering still gives the
same answers. `rewriting` makes a template's loops report what they read, and `rendering` does the skipping.
"""

"""The commands that need no window."""

from workbench.headless.command import run

__all__ = ["run"]

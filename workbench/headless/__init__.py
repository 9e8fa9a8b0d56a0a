"""`pie-workbench run`: one inferlet, in the terminal."""

from workbench.headless.command import run

__all__ = ["run"]

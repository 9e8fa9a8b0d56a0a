"""Tools for `tool_agent`. Unlike an inferlet, this file runs outside the sandbox, with your rights."""

import calendar
import datetime
from typing import Literal


def weekday(year: int, month: int, day: int) -> str:
    """The day of the week of a date."""
    return calendar.day_name[datetime.date(year, month, day).weekday()]


def convert_length(amount: float, unit: Literal["miles", "feet", "inches"]) -> str:
    """Convert miles, feet or inches to metres."""
    metres = {"miles": 1609.344, "feet": 0.3048, "inches": 0.0254}[unit]
    return f"{amount * metres:g} metres"

"""Lists and replaces the titles of a figure, its axes and its legends."""

from collections.abc import Mapping
from typing import Any

from workbench.figures.data import Figure

# A title is one of these fields of a part, or the title of an axis or a colour bar in such a field.
_ROLES = {
    "x": "Across",
    "x_title": "Across",
    "y": "Up",
    "y_title": "Up",
    "legend": "Legend",
    "colours": "Colours",
    "title": "Title",
}


def _fields(part: Any) -> dict[str, Any]:
    return {name: value for name in _ROLES if (value := getattr(part, name, None))}


def titles_of(figure: Figure) -> dict[str, str]:
    """Returns each distinct title, with a word for what it names."""
    return {
        value if isinstance(value, str) else value.title: _ROLES[name]
        for part in figure
        for name, value in _fields(part).items()
    }


def retitled(figure: Figure, titles: Mapping[str, str]) -> Figure:
    def changed(value: Any) -> Any:
        return (
            titles.get(value, value) if isinstance(value, str) else value._replace(title=changed(value.title))
        )

    return [
        part._replace(**{name: changed(value) for name, value in _fields(part).items()}) for part in figure
    ]

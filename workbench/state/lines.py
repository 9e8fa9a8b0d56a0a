"""Names a line of a run's source for the user. A line of a module also names its file."""

from engine.protocol.values import Site


def line_in(module: str, line: int) -> str:
    return f"line {line} of {module}" if module else f"line {line}"


def line_of(site: Site, program: str) -> str:
    return line_in("" if site.file == program else site.file, site.line)

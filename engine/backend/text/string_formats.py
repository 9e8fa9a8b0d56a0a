"""Says how to enforce the string formats that llguidance lacks, or is too lax about."""

from typing import Any

_HEX = "[0-9a-fA-F]"
_DIGITS = "[0-9]{1,9}"  # Without a bound, a small model could go on with digits for ever.
_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.{_DIGITS})?(?:[zZ]|[+-]{_MINUTE})"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def _amounts(units: str) -> str:
    """Matches amounts in one or more neighbouring units, as RFC 3339 has them in a duration."""
    runs = (units[start:end] for start in range(3) for end in range(start + 1, 4))
    return f"(?:{'|'.join(''.join(_DIGITS + unit for unit in run) for run in runs)})"


def _network(bits: int) -> str:
    """Matches an IPv4 network with a prefix of this length. All bits after the prefix are 0."""
    steps = (2 ** min(max(end - bits, 0), 8) for end in (8, 16, 24, 32))
    parts = (_BYTE if step == 1 else f"(?:{'|'.join(map(str, range(0, 256, step)))})" for step in steps)
    return r"\.".join(parts) + f"/{bits}"


# llguidance has the first four, but it allows leap seconds, the year 0, 29 February in any year, and endless digits.
_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P(?:{_amounts('YMD')}(?:T{_amounts('HMS')})?|T{_amounts('HMS')}|{_DIGITS}W)",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{
        f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for version in range(1, 9)
    },
    **dict.fromkeys(("base64", "byte"), _base64("[A-Za-z0-9+/]")),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "ipv4interface": rf"{_BYTE}(?:\.{_BYTE}){{3}}/(?:3[0-2]|[12]?[0-9])",
    "ipv4network": "|".join(map(_network, range(33))),
    "fraction": "-?[0-9]{1,20}(?:/[1-9][0-9]{0,19})?",
    "color": f"#(?:{_HEX}{{3}}){{1,2}}",
    "name-email": r"[A-Za-z]+(?: [A-Za-z]+)* <[\w+-]+(?:\.[\w+-]+)*@[A-Za-z0-9]+(?:[.-][A-Za-z0-9]+)*>",
}

# Each format maps to a schema for strings that have it. No grammar could say whether a path exists.
FORMATS: dict[str, dict[str, Any]] = {
    **{name: {"pattern": f"^(?:{pattern})$"} for name, pattern in _PATTERNS.items()},
    **{name: {} for name in ("path", "file-path", "directory-path", "password", "binary")},
    **{name: {"format": "uri"} for name in ("url", "iri", "multi-host-uri")},
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}

"""Parses sizes and durations."""

import re

_NUMBER = r"(?:\d+\.?\d*|\.\d+)"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([KMGT])(?:i?B|i)?|B)", re.IGNORECASE)
_DURATION_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_SECONDS = {
    name: seconds
    for names, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
    )
    for name in names.split()
}


def parse_size(text: str) -> int | None:
    """Return bytes, or None. `20GB`, `20 GiB` and `20Gi` are all 20 × 2^30, as GPU vendors count."""
    found = _SIZE.fullmatch(text.strip()) if len(text) < 40 else None
    if found is None:
        return None
    power = " KMGT".index((found[2] or " ").upper())
    return round(float(found[1]) * (1 << 10 * power))


def parse_duration(text: str) -> float | None:
    """Return the seconds in text such as `90s`, `10m` or `1h 30m`, or None."""
    text = text.strip()
    if not 0 < len(text) < 40 or _DURATION_PART.sub("", text):
        return None
    parts = _DURATION_PART.findall(text)
    if any(unit not in _SECONDS for _, unit in parts):
        return None
    seconds = float(sum(float(number) * _SECONDS[unit] for number, unit in parts))
    return int(seconds) if seconds.is_integer() else seconds

"""Turns the JSON log records of Docker and of Python loggers into plain lines."""

import json

_TEXT_KEYS = ("log", "message", "msg", "exc_info", "exc_text", "exception")
_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


def unpack_json_record(line: str) -> list[str]:
    """Return the text lines in a JSON record. Any other line is returned unchanged."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return [line]
    texts = [record[key] for key in _TEXT_KEYS if isinstance(record.get(key), str)]
    prefix = ""
    if (name := record.get("processName")) and (pid := record.get("process")):
        prefix = f"({name} pid={pid}) "
    if (level := str(record.get("levelname") or record.get("level")).upper()) in _LEVELS:
        prefix += f"{level} 00:00:00 "
    return [prefix + part for text in texts for part in text.splitlines()] or [line]

"""Which values are secrets, by the names that they are kept under."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_NAME = re.compile(
    r"(^|_)(token|secret|password|passwd|passphrase|credentials?|pat|authorization|apikey"
    r"|(api|access|private|secret|license|account)_key)(_|$)|password$"
)
# Names that only speak of a secret, and the tokens of a language model.
_HARMLESS_NAME = re.compile(
    r"_(path|file|dir|url|mode|ids?|name)$|(^|_)(bos|eos|pad|unk|sep|cls|mask|stop|image|video|audio)_token$"
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
# Masking every "1" or "true" in a log would ruin it and protect nothing.
_SHORTEST = 6


def find_secrets(values: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """The secrets in an environment or a config, by dotted name."""
    return dict(_walk(values, prefix))


@functools.lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    plain = re.sub(r"[^a-z0-9]+", "_", name.lower())
    return bool(_SECRET_NAME.search(plain)) and not _HARMLESS_NAME.search(plain)


def mask_of(name: str) -> str:
    return f"***{name}***"


def _walk(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, str):
            if len(value) >= _SHORTEST and is_secret(str(key)):
                yield f"{prefix}{key}", value
            elif "@" in value and (url := _PASSWORD_IN_URL.search(value)) and len(url[1]) >= _SHORTEST:
                yield f"{prefix}{key}:password", url[1]
        elif value and isinstance(value, dict):
            yield from _walk(value, f"{prefix}{key}.")

"""Recognizes secrets, by their names or their form, and defines their placeholders."""

import functools
import json
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_SECRET_NAME = re.compile(
    r"(^|_)(token|secret|password|passwd|passphrase|credentials?|pat|authorization|apikey|webhook"
    r"|(api|access|private|secret|license|account|ssh|deploy|signing|master|encryption)_key)(_|$)"
    r"|(password|secret|(auth|access|api|hf)token)$"
)
# These names describe a secret without holding one, or refer to a language model's tokens.
_HARMLESS_NAME = re.compile(
    r"(?<!webhook)_(path|file|dir|url|mode|ids?|name|type|count|limit|budget|length|size|latency)$"
    r"|(^|_)(bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|special|image|video|audio|per|first|next|last)"
    r"_token(_|$)"
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
# Hugging Face's and GitHub's tokens are recognized under any name.
_TOKEN = re.compile(r"\b(?:hf_[A-Za-z]{34}|gh[pousr]_[A-Za-z0-9]{36}|github_pat_\w{82})\b")
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]{3,200})([=:]) ?")
_VALUE = re.compile(r"""(?:"([^"]*)"|'([^']*)'|([^\s,}\]'"]+)),?""")
# This matches an interpolation, or a masked value in the arguments of a resumed run.
_PLACEHOLDER = re.compile(r"\$\{|^\*\*\*.+\*\*\*$")
# Masking every "1" or "true" in a log would ruin it and protect nothing.
_MIN_LENGTH = 6
_MIN_LINE_LENGTH = 20


def find_secrets(values: Mapping[str, Any]) -> dict[str, str]:
    """Return the secrets in an environment or a config, by dotted name."""
    return dict(_walk(values, ""))


def secrets_in_words(words: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield (name, value) for the secrets in a command: `HF_TOKEN=x,y`, `--api-key x` or `{HF_TOKEN: x}`."""
    flag = ""
    for word in words:
        pairs = [(flag, word)] if flag and not word.startswith("-") else []
        for assignment in _ASSIGNMENT.finditer(word):
            if is_secret(assignment[1]):
                values = ["".join(found) for found in _VALUE.findall(word, assignment.end())]
                # Only an override can sweep. In a mapping or a script, a comma ends the value.
                swept = assignment.start() <= 2 and assignment[2] == "="
                pairs += [(assignment[1], value) for value in (values if swept else values[:1])]
        for name, value in pairs:
            if len(value) >= _MIN_LENGTH and not _PLACEHOLDER.search(value) and is_secret(name):
                yield name.lstrip("-"), value
        flag = word if word.startswith("--") and "=" not in word else ""


@functools.lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    plain = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return bool(_SECRET_NAME.search(plain)) and not _HARMLESS_NAME.search(plain)


@functools.lru_cache(maxsize=256)
def spellings(secret: str) -> tuple[str, ...]:
    """Return the forms in which a secret may be printed: plain, JSON, repr, URL-encoded, or line by line."""
    lines = [line.strip() for line in secret.splitlines()]
    found = [
        secret,
        json.dumps(secret)[1:-1],
        json.dumps(secret, ensure_ascii=False)[1:-1],
        repr(secret)[1:-1],
        urllib.parse.quote(secret, safe="", errors="replace"),
        *(line for line in lines if len(line) >= (_MIN_LENGTH if len(lines) == 1 else _MIN_LINE_LENGTH)),
    ]
    return tuple(dict.fromkeys(found))


def is_plain_word(secret: str) -> bool:
    """Whether a secret is a word such as "postgres", which other text holds by chance."""
    return bool(re.fullmatch("[a-z]{,15}", secret))


def placeholder(name: str) -> str:
    return f"***{name}***"


@functools.lru_cache(maxsize=8)
def placeholder_pattern(names: tuple[str, ...]) -> re.Pattern[str]:
    """Match the placeholders of only these names, since `***this***` may be Markdown in a prompt."""
    return re.compile(rf"\*\*\*({'|'.join(map(re.escape, names)) or '(?!)'})\*\*\*")


def env_var_name(name: str) -> str:
    """Return the environment variable that passes this secret to a rerun command or a resumed run."""
    bare = name.removeprefix("env.")
    variable = re.sub(r"\W+|^(?=\d)", "_", bare, flags=re.ASCII)
    return variable if variable == bare else variable.upper()


def _walk(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, str):
            if len(value) >= _MIN_LENGTH:
                yield from _find_in_text(f"{prefix}{key}", value, is_secret(str(key)))
        elif value and isinstance(value, dict):
            yield from _walk(value, f"{prefix}{key}.")
        elif value and isinstance(value, list):
            words = [item for item in value if isinstance(item, str)]
            if key == "command":
                yield from secrets_in_words(words)
            for index, word in enumerate(words):
                if len(word) >= _MIN_LENGTH:
                    yield from _find_in_text(f"{prefix}{key}.{index}", word, is_secret(str(key)))


def _find_in_text(name: str, text: str, has_secret_name: bool) -> Iterator[tuple[str, str]]:
    if has_secret_name:
        yield name, text
    elif "@" in text and (url := _PASSWORD_IN_URL.search(text)) and len(url[1]) >= _MIN_LENGTH:
        yield f"{name}:password", url[1]
    elif "_" in text and (token := _TOKEN.search(text)):
        yield f"{name}:token", token[0]

"""Writes a text so that it is read back as that text."""

import re


def escape_interpolation(text: str) -> str:
    """Keep OmegaConf from reading `${`. It takes the backslashes before one in pairs."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def text_override(key: str, text: str) -> str:
    """Return the override that sets a key to exactly this text."""
    from hydra.core.override_parser.types import Quote, QuotedString  # Hydra is slow to import.

    return f"{key}={QuotedString(escape_interpolation(text), Quote.single).with_quotes()}"

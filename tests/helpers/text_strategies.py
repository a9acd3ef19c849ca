"""Hypothesis strategies for the text that users and engines can produce."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)

_AWKWARD = [
    *"\n\r\t\x1b\x85\udcff\ufffe\u2028'\"\\!$`%&<#-* é😀",
    *(
        "\x1b[31m",
        "]]>",
        "::error::",
        "\n::error::",
        "##[error]",
        "\n--- ",
        "[bold]",
        "[/]",
        "$float",
        "$(id)",
    ),
]


def texts(characters=None):
    characters = st.characters(exclude_categories=()) if characters is None else characters
    return st.lists(characters | st.sampled_from(_AWKWARD), max_size=8).map("".join)

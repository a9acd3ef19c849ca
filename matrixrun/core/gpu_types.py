"""Matches the type of GPU that a cell asks for against the names of a node's GPUs.

A type matches a name that holds its words in a row, so `A100` matches both Ray's `A100-80G` and NVML's
`NVIDIA A100-SXM4-80GB`, while `L4` does not match `L40S`.
"""

import functools
import re


@functools.cache
def type_tag(gpu_type: str) -> str:
    """Return the tag of the nodes that have this type of GPU."""
    return _tag(_words(gpu_type))


@functools.cache
def node_tags(names: tuple[str, ...]) -> frozenset[str]:
    """Return the tag of each type that matches one of these names."""
    return frozenset(
        _tag(words[start:end])
        for words in map(_words, names)
        for start in range(len(words))
        for end in range(start + 1, len(words) + 1)
    )


def matches(gpu_type: str | None, names: tuple[str, ...]) -> bool:
    return gpu_type is None or type_tag(gpu_type) in node_tags(names)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())


def _tag(words: list[str]) -> str:
    return "-".join(["gpu", *words])

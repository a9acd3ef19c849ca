"""Turns an engine's own counters into metrics, which have the same names under every driver."""

import re
from collections.abc import Iterable, Mapping

# The metric for each of the engines' counters, which are named without Prometheus's suffix `_total`.
_METRICS = {
    "vllm:spec_decode_num_drafts": "speculative_drafts",
    "vllm:spec_decode_num_draft_tokens": "speculative_draft_tokens",
    "vllm:spec_decode_num_accepted_tokens": "speculative_accepted_tokens",
    "vllm:prefix_cache_queries": "prefix_cache_queries",
    "vllm:prefix_cache_hits": "prefix_cache_hits",
    "vllm:external_prefix_cache_hits": "external_prefix_cache_hits",
    "vllm:num_preemptions": "preemptions",
    "sglang:cached_tokens": "prefix_cache_hits",
    "sglang:num_retracted_requests": "preemptions",
}
_RATES = {
    "speculative_acceptance_rate": ("speculative_accepted_tokens", "speculative_draft_tokens"),
    "kv_transfer_rate": ("kv_transfer_tokens", "uncached_prompt_tokens"),
    "prefix_cache_hit_rate": ("prefix_cache_hits", "prefix_cache_queries"),
}
_SAMPLE = re.compile(r"^([\w:]+)(?:\{.*\})? +(\d[\d.]*(?:[eE][+-]?\d+)?)", re.MULTILINE)


def from_samples(samples: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Return the known counters among (name, value) pairs, each summed over its labels."""
    return add({metric: value} for name, value in samples if (metric := _METRICS.get(name)))


def from_prometheus(text: str) -> dict[str, float]:
    return from_samples((name.removesuffix("_total"), float(value)) for name, value in _SAMPLE.findall(text))


def by_label(text: str, counter: str, label: str) -> dict[str, float]:
    """Return one counter of a Prometheus page for each value of a label, summed over its other labels."""
    sample = re.compile(rf'^{counter}_total\{{(?:.*,)?{label}="([^"]*)".*\}} +(\S+)', re.MULTILINE)
    return add({name: float(value)} for name, value in sample.findall(text))


def add(readings: Iterable[Mapping[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for reading in readings:
        for name, value in reading.items():
            totals[name] = totals.get(name, 0) + value
    return totals


def increase(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, float]:
    """Return what was counted between two readings. A server may list a counter only once it is used."""
    return {name: round(value - before.get(name, 0)) for name, value in after.items()}


def with_rates(counters: Mapping[str, float]) -> dict[str, float]:
    rates = {
        name: round(counters[part] / counters[total], 6) if counters[total] else 0.0
        for name, (part, total) in _RATES.items()
        if part in counters and total in counters
    }
    return {**counters, **rates}

"""Formats sizes for display."""


def format_size(count: float) -> str:
    """Format bytes in the largest binary unit that they fill, such as "20 GiB" or "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if round(abs(count), 1) < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.1f}".removesuffix(".0") + f" {unit}"

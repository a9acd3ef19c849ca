"""The history's JSON format. Runs, causes, versions and environments repeat, so each is stored once."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from matrixrun.core.cause import Cause
from matrixrun.core.environment import Environment
from matrixrun.core.identity_cache import IdentityCache
from matrixrun.storage.history.records import History, PastOutcome

FORMAT = 1
FILE_HEADER = re.compile(rb'\{"format":\d+,"runs":')
_CAUSE_FIELDS = ("type", "message", "code", "kind")
_LIMITS = dict.fromkeys(("time", "seconds"), 2**35)
_LIMITS |= dict.fromkeys(("peak_memory", "peak_gpu_memory", "gpu_budget"), 2**60)


class NewerFormatError(Exception):
    """The file was written by a newer matrixrun, in a format that this one cannot read."""


def encode(history: History) -> bytes:
    runs: dict[tuple[float, str], int] = {}
    causes: dict[Cause, int] = {}
    versions: dict[tuple[tuple[str, str], ...], int] = {}
    environments: dict[str, int] = {}  # By their JSON.

    @IdentityCache
    def environment_index(environment: Environment) -> int:
        # The packages have a table of their own, since a new commit seldom changes them.
        packages = versions.setdefault(tuple(sorted(environment.packages.items())), len(versions))
        checkouts = {name: dataclasses.asdict(checkout) for name, checkout in environment.checkouts.items()}
        text = json.dumps({"packages": packages, "checkouts": checkouts}, sort_keys=True)
        return environments.setdefault(text, len(environments))

    def encode_outcome(outcome: PastOutcome) -> dict[str, Any]:
        fields = {
            "run": runs.setdefault((outcome.time, outcome.run), len(runs)),
            "verdict": outcome.verdict,
            "red": outcome.red or None,
            "unsteady": outcome.unsteady or None,
            "seconds": outcome.seconds,
            "peak_memory": outcome.peak_memory,
            "peak_gpu_memory": outcome.peak_gpu_memory,
            "cause": outcome.cause and causes.setdefault(outcome.cause, len(causes)),
            "versions": versions.setdefault(tuple(outcome.versions.items()), len(versions)),
            "environment": outcome.environment and environment_index(outcome.environment),
            "metrics": outcome.metrics or None,
        }
        return {name: value for name, value in fields.items() if value is not None}

    cells = {
        key: {
            "suite": cell.suite,
            "id": cell.id,
            "axes": cell.axes,
            "gpu_budget": cell.gpu_budget,
            "outcomes": [encode_outcome(outcome) for outcome in cell.outcomes],
        }
        for key, cell in history.cells.items()
    }
    data = {
        "format": FORMAT,
        "runs": [{"time": time, "name": name} for time, name in runs],
        "causes": [{name: getattr(cause, name) for name in _CAUSE_FIELDS} for cause in causes],
        "versions": [dict(pairs) for pairs in versions],
        "environments": list(map(json.loads, environments)),
        "cells": cells,
        "rules": {key: dataclasses.asdict(rule) for key, rule in history.rules.items()},
    }
    return json.dumps(data, separators=(",", ":")).encode() + b"\n"


def decode(content: bytes) -> History:
    """Parse a history file. Raises NewerFormatError, or ValueError if the content is damaged."""
    if not content.strip():
        return History()
    import msgspec

    try:
        data = json.loads(content)
        if msgspec.convert(data["format"], int) > FORMAT:
            raise NewerFormatError(data["format"])
        causes = msgspec.convert(data["causes"], list[Cause])
        environments = [
            msgspec.convert({**stored, "packages": data["versions"][stored["packages"]]}, Environment)
            for stored in data.get("environments", ())
        ]
        cells = {key: cell for key, cell in data["cells"].items() if cell["outcomes"]}
        for cell in cells.values():
            _check_ranges(cell)
            for outcome in cell["outcomes"]:
                run = data["runs"][outcome["run"]]
                outcome["time"], outcome["run"] = run["time"], run["name"]
                outcome["versions"] = data["versions"][outcome["versions"]]
                if "cause" in outcome:
                    outcome["cause"] = causes[outcome["cause"]]
                if "environment" in outcome:
                    outcome["environment"] = environments[outcome["environment"]]
                _check_ranges(outcome)
                if not all(map(math.isfinite, outcome.get("metrics", {}).values())):
                    raise ValueError("a metric is not finite")
        for rule in data["rules"].values():
            _check_ranges(rule)
        return msgspec.convert({"cells": cells, "rules": data["rules"]}, History)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from error
    except (TypeError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError("it does not have the structure of a history") from error


def _check_ranges(fields: Mapping[str, Any]) -> None:
    """Reject negative, huge and NaN values, which would break planning and date formatting."""
    for name, limit in _LIMITS.items():
        if (value := fields.get(name)) is not None and not 0 <= value < limit:
            raise ValueError(f"{name} is out of range: {value!r:.40}")

"""Whether a failed attempt gets another, when, and why."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tenacity

from matrixrun.cell.driver import driver_traits
from matrixrun.core.attempt import Attempt, fast_paths_dropped
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Config
from matrixrun.diagnose.signature import signature
from matrixrun.results.rule_status import RuleStatus, active_rules, recorded_match

NODE_LOST, SUPERVISOR_LOST = "NodeLost", "SupervisorLost"
MAX_DISPLACEMENTS = 3
_LONGEST_BACKOFF = 60.0
_VAIN_RETRIES_TO_GIVE_UP = 5
_NOT_DUE_TO_CACHE = ("oom", "network", "port", "access")
_TIMEOUT = re.compile(r"time(d)? ?out", re.IGNORECASE)


@dataclass(frozen=True)
class Decision:
    again: bool
    reason: str
    delay: float = 0.0


@dataclass(frozen=True)
class Start:
    """The fast paths that an attempt must do without, to find out whether they caused a failure."""

    empty_cache: bool = False
    cold: bool = False


def next_start(attempts: Sequence[Attempt], config: Config) -> Start:
    """Return how to start the attempt that follows these, which are those of one round.

    The compile cache is ruled out first and the warm start next, so that a pass says which was at fault.
    The last attempt that is allowed rules out both.
    """
    counted = [attempt for attempt in attempts if attempt.counts]
    is_last = len(counted) + 1 >= config["retry"]["attempts"]
    return Start(
        empty_cache=any(_may_be_due_to_cache(attempt, config) for attempt in counted),
        cold=any(
            attempt.warm
            and _failed_to_start(attempt, config)
            and (is_last or not _may_be_due_to_cache(attempt, config))
            for attempt in counted
        ),
    )


def _failed_to_start(attempt: Attempt, config: Config) -> bool:
    traits = driver_traits(config["driver"])
    own_fault = attempt.ending != "error" or _is(attempt, SUPERVISOR_LOST)
    return (
        traits.needs_model
        and attempt.cause is not None
        and attempt.phase in traits.warm_start_phases
        and own_fault
    )


def _may_be_due_to_cache(attempt: Attempt, config: Config) -> bool:
    cause, seeded = attempt.cause, attempt.seeded and config.get("compile_cache") == "seeded"
    if not seeded or cause is None or attempt.ending == "error" or cause.kind in _NOT_DUE_TO_CACHE:
        return False
    if not driver_traits(config["driver"]).needs_model:
        return attempt.ending == "failed"
    # An engine reads its cache while it loads. To retry its later failures would let races pass as flaky.
    return attempt.phase in ("start", "load") or cause.kind == "compile"


def needs_gpu_alone(attempts: Sequence[Attempt]) -> bool:
    return any(a.counts and a.shared_gpu and a.cause and a.cause.kind == "oom" for a in attempts)


class RetryPolicy:
    """Remembers how the run's other cells fared, to stop retrying what retries do not mend."""

    def __init__(self) -> None:
        self._fault_of: dict[str, str | None] = {}
        self._failing: Counter[str | None] = Counter()
        self._failed_retries: Counter[str] = Counter()
        self._recovered: set[str] = set()

    def note(self, cell: str, attempt: Attempt) -> None:
        fault = signature(attempt.cause) if attempt.cause else None
        if cell in self._fault_of:
            before = self._fault_of[cell]
            self._failing[before] -= 1
            if before and before == fault:
                self._failed_retries[before] += 1
            elif before and not fault:
                self._recovered.add(before)
        self._fault_of[cell] = fault
        self._failing[fault] += 1

    def decide(self, attempts: Sequence[Attempt], config: Config, rules: list[RuleStatus]) -> Decision:
        """`attempts` are those of one round. The last of them failed."""
        last, counted = attempts[-1], [attempt for attempt in attempts if attempt.counts]
        assert last.cause is not None
        if last.ending == "displaced":
            return Decision(True, "its GPU was filled by someone else; this spends no retry")
        if last.ending != "error" and (
            rule := next((r for r in active_rules(rules, "xfail") if recorded_match(r, last)), None)
        ):
            return Decision(False, f"rule {rule.name} expects this failure")
        flaky = next((rule for rule in active_rules(rules, "flaky") if recorded_match(rule, last)), None)
        if not flaky and self._circuit_breaker_open(signature(last.cause)):
            return Decision(False, "most of the run fails this way, and no retry has mended it")
        again, why = (
            (True, f"rule {flaky.name} calls this error flaky") if flaky else _by_kind(last, config["retry"])
        )
        start = next_start(counted, config)
        if dropped := fast_paths_dropped(
            last, warm=last.warm and not start.cold, seeded=last.seeded and not start.empty_cache
        ):
            again, why = True, f"the next attempt starts {dropped}, to see whether that cures it"
        if not again:
            return Decision(False, why)
        # A flaky rule would mean nothing if it were allowed one attempt.
        most = max(config["retry"]["attempts"], 2 if flaky else 1)
        return _by_count(len(counted), most, 0 if dropped else config["retry"]["backoff"] or 0, why)

    def _circuit_breaker_open(self, fault: str) -> bool:
        widespread = (
            2 * self._failing[fault] > len(self._fault_of)
            and self._failing[fault] >= _VAIN_RETRIES_TO_GIVE_UP
        )
        return (
            widespread
            and self._failed_retries[fault] >= _VAIN_RETRIES_TO_GIVE_UP
            and fault not in self._recovered
        )


def _by_kind(attempt: Attempt, retry: Mapping[str, Any]) -> tuple[bool, str]:
    cause, kinds = attempt.cause, retry["kinds"]
    assert cause is not None
    if _is(attempt, NODE_LOST) or _is(attempt, SUPERVISOR_LOST):
        return True, "it was lost, through no fault of the cell"
    if kinds is not None:
        listed = "any" in kinds or cause.kind in kinds
        return listed, f"retry.kinds {'covers' if listed else 'does not cover'} kind {cause.kind}"
    if cause.kind == "oom":
        if attempt.shared_gpu:
            return True, "it ran out of memory on a shared GPU; the next attempt runs alone"
        return False, "it ran out of memory with no neighbour to blame"
    if reason := _transient_fault(cause):
        return True, f"{reason} may not happen again"
    return False, f"a second try does not mend kind {cause.kind}"


def _transient_fault(cause: Cause) -> str | None:
    if cause.kind == "distributed" and _TIMEOUT.search(str(cause)):
        return "a collective's timeout"
    if cause.kind == "crash" and cause.type in ("SIGKILL", "SIGTERM"):
        return "a kill from outside"
    return {"port": "a taken port", "network": "a network fault"}.get(cause.kind)


def _by_count(spent: int, most: int, backoff: float, why: str) -> Decision:
    """Tenacity's policy without its loop: the dispatcher does the waiting, so that no GPU is held for it."""
    wait = tenacity.wait_exponential(multiplier=backoff, max=max(backoff, _LONGEST_BACKOFF))
    # The jitter keeps cells that collided from colliding again.
    policy = tenacity.Retrying(
        stop=tenacity.stop_after_attempt(most), wait=wait + tenacity.wait_random(0, backoff / 4)
    )
    state = tenacity.RetryCallState(policy, None, (), {})
    state.attempt_number = spent
    if policy.stop(state):
        return Decision(False, f"it has had its {most} attempt{'s' * (most > 1)} (retry.attempts)")
    return Decision(True, why, round(policy.wait(state), 3))


def _is(attempt: Attempt, type: str) -> bool:
    return attempt.ending == "error" and attempt.cause is not None and attempt.cause.type == type

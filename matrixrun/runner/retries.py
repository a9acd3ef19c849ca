"""Decides whether a failed attempt is retried, after what delay, and with which fast paths."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import tenacity

from matrixrun.cell.driver import driver_traits
from matrixrun.core.attempt import Attempt, fast_paths_dropped
from matrixrun.core.cause import Cause
from matrixrun.core.config import CellConfig, RetryConfig
from matrixrun.core.plural import plural
from matrixrun.core.rule import Action, Rule
from matrixrun.diagnose.signature import signature
from matrixrun.results.rule_status import RuleStatus, active_rules, recorded_match

NODE_LOST, SUPERVISOR_LOST = "NodeLost", "SupervisorLost"
MAX_DISPLACEMENTS = 3
_MAX_BACKOFF_SECONDS = 60.0
_CIRCUIT_BREAKER_THRESHOLD = 5
_NOT_DUE_TO_CACHE = ("oom", "network", "port", "access")
_TIMEOUT = re.compile(r"time(d)? ?out", re.IGNORECASE)


@dataclass(frozen=True)
class RetryDecision:
    again: bool
    reason: str
    delay: float = 0.0


RUN_ALONE = RetryDecision(True, "other cells had used its engine, so it runs alone; this spends no retry")


@dataclass(frozen=True)
class StartOptions:
    """The fast paths to turn off for an attempt, to find out whether they caused a failure."""

    empty_cache: bool = False
    cold: bool = False


def next_start(attempts: Sequence[Attempt], config: CellConfig) -> StartOptions:
    """Return how to start the attempt that follows these, which are those of one round.

    The compile cache is ruled out first and the warm start next, so that a pass shows which was at fault.
    The last attempt that is allowed rules out both.
    """
    counted = [attempt for attempt in attempts if attempt.counts]
    is_last = len(counted) + 1 >= config.retry.attempts
    return StartOptions(
        empty_cache=any(_may_be_due_to_cache(attempt, config) for attempt in counted),
        cold=any(
            attempt.warm
            and _failed_to_start(attempt, config)
            and (is_last or not _may_be_due_to_cache(attempt, config))
            for attempt in counted
        ),
    )


def _failed_to_start(attempt: Attempt, config: CellConfig) -> bool:
    traits = driver_traits(config.driver)
    caused_by_cell = attempt.ending != "error" or _is_error(attempt, SUPERVISOR_LOST)
    return (
        traits.needs_model
        and attempt.cause is not None
        and attempt.phase in traits.warm_start_phases
        and caused_by_cell
    )


def _may_be_due_to_cache(attempt: Attempt, config: CellConfig) -> bool:
    # A config that was stored before the key existed does not get its default, "seeded".
    cause, seeded = attempt.cause, attempt.seeded and config.raw.get("compile_cache") == "seeded"
    if not seeded or cause is None or attempt.ending == "error" or cause.kind in _NOT_DUE_TO_CACHE:
        return False
    if not driver_traits(config.driver).needs_model:
        return attempt.ending == "failed"
    # An engine reads its cache while it loads. To retry its later failures would let races pass as flaky.
    return attempt.phase in ("start", "load") or cause.kind == "compile"


def needs_gpu_alone(attempts: Sequence[Attempt]) -> bool:
    """Whether the cell has run out of memory on a shared GPU."""
    causes = (attempt.cause for attempt in attempts if attempt.counts and attempt.shared_gpu)
    return any(cause and cause.kind == "oom" for cause in causes)


class RetryPolicy:
    """Decides retries for a whole run. It stops retrying an error that most cells have and no retry fixed."""

    def __init__(self) -> None:
        self._last_signature: dict[str, str | None] = {}  # By cell. None after a pass.
        self._failing: Counter[str | None] = Counter()  # Cells, by their last signature.
        self._failed_retries: Counter[str] = Counter()
        self._recovered: set[str] = set()

    def record(self, cell: str, attempt: Attempt) -> None:
        """Update the circuit breaker's counts with an attempt."""
        if not attempt.counts:
            return
        current = signature(attempt.cause) if attempt.cause else None
        if cell in self._last_signature:
            before = self._last_signature[cell]
            self._failing[before] -= 1
            if before and before == current:
                self._failed_retries[before] += 1
            elif before and not current:
                self._recovered.add(before)
        self._last_signature[cell] = current
        self._failing[current] += 1

    def decide(
        self, attempts: Sequence[Attempt], config: CellConfig, rules: list[RuleStatus]
    ) -> RetryDecision:
        """Decide what follows the attempts of one round, of which the last failed."""
        last, counted = attempts[-1], [attempt for attempt in attempts if attempt.counts]
        assert last.cause is not None
        if last.ending == "displaced":
            return RetryDecision(True, "its GPU was lost, or filled by someone else; this spends no retry")
        if last.follows_other_cells:
            return RUN_ALONE
        if last.ending != "error" and (rule := _matching_rule(rules, "xfail", last)):
            return RetryDecision(False, f"rule {rule.name} expects this failure")
        flaky = _matching_rule(rules, "flaky", last)
        if not flaky and self._circuit_breaker_open(signature(last.cause)):
            return RetryDecision(False, "most of the run fails this way, and no retry has fixed it")
        again, reason = _retry_by_rule_or_kind(last, flaky, config.retry)
        start = next_start(counted, config)
        if dropped := fast_paths_dropped(
            last, warm=last.warm and not start.cold, seeded=last.seeded and not start.empty_cache
        ):
            again, reason = True, f"the next attempt starts {dropped}, to see whether that cures it"
        if not again:
            return RetryDecision(False, reason)
        backoff = 0 if dropped else config.retry.backoff or 0
        return _retry_within_limit(len(counted), _attempt_limit(config, flaky), backoff, reason)

    def _circuit_breaker_open(self, error: str) -> bool:
        widespread = (
            2 * self._failing[error] > len(self._last_signature)
            and self._failing[error] >= _CIRCUIT_BREAKER_THRESHOLD
        )
        return (
            widespread
            and self._failed_retries[error] >= _CIRCUIT_BREAKER_THRESHOLD
            and error not in self._recovered
        )


def decide_after_comparison(
    attempts: Sequence[Attempt], config: CellConfig, rules: list[RuleStatus]
) -> RetryDecision:
    """Decide what follows the attempts of one round, of which the last is a mismatch or a regression."""
    last = attempts[-1]
    if last.follows_other_cells:
        return RUN_ALONE
    if rule := _matching_rule(rules, "xfail", last):
        return RetryDecision(False, f"rule {rule.name} expects this failure")
    flaky = _matching_rule(rules, "flaky", last)
    # Only a rule that is about this regression may retry it, and not one that covers any failure.
    if last.cause and last.cause.kind == "regression" and not (flaky and (flaky.kind or flaky.error)):
        return RetryDecision(False, "a lucky retry would hide the regression")
    again, reason = _retry_by_rule_or_kind(last, flaky, config.retry)
    if not again:
        return RetryDecision(False, reason)
    made = sum(attempt.counts for attempt in attempts)
    return _retry_within_limit(made, _attempt_limit(config, flaky), config.retry.backoff or 0, reason)


def _attempt_limit(config: CellConfig, flaky: Rule | None) -> int:
    # A flaky rule would mean nothing if it were allowed one attempt.
    return max(config.retry.attempts, 2 if flaky else 1)


def _matching_rule(rules: list[RuleStatus], action: Action, attempt: Attempt) -> Rule | None:
    return next((rule for rule in active_rules(rules, action) if recorded_match(rule, attempt)), None)


def _retry_by_rule_or_kind(attempt: Attempt, flaky: Rule | None, retry: RetryConfig) -> tuple[bool, str]:
    cause, kinds = attempt.cause, retry.kinds
    assert cause is not None
    if flaky:
        return True, f"rule {flaky.name} calls this error flaky"
    if _is_error(attempt, NODE_LOST) or _is_error(attempt, SUPERVISOR_LOST):
        return True, "it was lost, through no fault of the cell"
    if kinds is not None:
        listed = "any" in kinds or cause.kind in kinds
        return listed, f"retry.kinds {'covers' if listed else 'does not cover'} kind {cause.kind}"
    if cause.kind == "oom":
        if attempt.shared_gpu:
            return True, "it ran out of memory on a shared GPU; the next attempt runs alone"
        return False, "it ran out of memory with no other cell on its GPU"
    if fault := _transient_fault(cause):
        return True, f"{fault} may not happen again"
    return False, f"a retry does not fix kind {cause.kind}"


def _transient_fault(cause: Cause) -> str | None:
    if cause.kind == "distributed" and _TIMEOUT.search(str(cause)):
        return "a collective's timeout"
    if cause.kind == "crash" and cause.type in ("SIGKILL", "SIGTERM"):
        return "a kill from outside"
    return {"port": "a taken port", "network": "a network fault"}.get(cause.kind)


def _retry_within_limit(attempts_made: int, limit: int, backoff: float, reason: str) -> RetryDecision:
    """Apply tenacity's stop and wait policies. The dispatcher does the waiting, so no GPU is held for it."""
    wait = tenacity.wait_exponential(multiplier=backoff, max=max(backoff, _MAX_BACKOFF_SECONDS))
    # The jitter keeps cells that collided from colliding again.
    policy = tenacity.Retrying(
        stop=tenacity.stop_after_attempt(limit), wait=wait + tenacity.wait_random(0, backoff / 4)
    )
    state = tenacity.RetryCallState(policy, None, (), {})
    state.attempt_number = attempts_made
    if policy.stop(state):
        return RetryDecision(False, f"it has had its {plural(limit, 'attempt')} (retry.attempts)")
    return RetryDecision(True, reason, round(policy.wait(state), 3))


def _is_error(attempt: Attempt, type: str) -> bool:
    return attempt.ending == "error" and attempt.cause is not None and attempt.cause.type == type

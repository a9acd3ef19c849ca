import pytest

from matrixrun.core.config import TimeoutConfig
from matrixrun.node.watchdog import Watchdog

LIMITS = TimeoutConfig({"total": 1000, "silence": 60, "grace": 15})


def alarm_while_printing(line, watchdog=None):
    watchdog = watchdog or Watchdog(LIMITS, 0)
    for second in range(1, 200):
        watchdog.on_output(
            line.format(n=second, clock=f"{second // 60:02}:{second % 60:02}").encode(), second
        )
        if alarm := watchdog.alarm(second):
            return alarm.limit
    return None


@pytest.mark.parametrize(
    "line",
    [
        "\rLoading shards:  40%|####      | 2/5 [{clock}<{clock}, {n}.25s/it]",
        "\rmodel.safetensors: 12%|#  | 1.2G/9.9G [{clock}<?, {n}MB/s]",
        "INFO 12-25 07:{clock} [shm_broadcast.py:456] No available shared memory broadcast block found\n",
        'INFO:     127.0.0.1:4{n} - "GET /health HTTP/1.1" 200 OK\n',
        "2026-12-25 07:{clock},123 Waiting for 1 local core engine proc(s) after {n} seconds\n",
    ],
)
def test_a_line_in_which_only_a_clock_changes_is_not_progress(line):
    assert alarm_while_printing(line) == "silence"


@pytest.mark.parametrize("line", ["\rProcessed prompts: {n}/500 [{clock}<?]", "layer {n} is loaded\n"])
def test_a_line_with_a_rising_count_is_progress(line):
    assert alarm_while_printing(line) is None


def test_a_busy_compiler_defers_the_alarm_but_does_not_clear_a_fault():
    watchdog = Watchdog(LIMITS, 0)
    watchdog.on_error(0)
    watchdog.on_compiling(800)
    assert watchdog.alarm(810) is None
    assert watchdog.alarm(820).limit == "grace"
    watchdog.on_compiling(1000)
    assert watchdog.alarm(1001).limit == "total"


@pytest.mark.parametrize(("line", "limit"), [("still waiting\n", "grace"), ("step {n}\n", None)])
def test_after_a_fault_an_attempt_is_ended_only_if_it_makes_no_progress(line, limit):
    watchdog = Watchdog(LIMITS, 0)
    watchdog.on_error(0)
    assert alarm_while_printing(line, watchdog) == limit

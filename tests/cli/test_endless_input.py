"""A file with no end, or an absurd count, is refused at once and in little memory."""

import os

import pytest

LIMITS = ("prlimit", f"--as={2**31}", "--cpu=30")
SUITE = "set: {model: smollm}"


def make_sparse(path):
    with path.open("wb") as file:
        file.truncate(2**36)


ENDLESS = {"device": lambda path: path.symlink_to("/dev/zero"), "fifo": os.mkfifo}


@pytest.mark.parametrize("kind", ENDLESS)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("p.jsonl", ["plan", "suite=s", "workload.data=p.jsonl"]),
        ("suites/endless.yaml", ["plan", "suite=endless"]),
        ("r/events.jsonl", ["report", "r"]),
    ],
)
def test_a_device_or_a_fifo_is_refused(workplace, kind, name, arguments):
    workplace.write("suites/s.yaml", SUITE)
    (workplace.path / "r").mkdir()
    ENDLESS[kind](workplace.path / name)

    outcome = workplace.run(*arguments, prefix=LIMITS, timeout=120)

    assert outcome.code == 2, outcome.output


def test_a_prompt_file_of_one_huge_line_is_refused(workplace):
    workplace.write("suites/s.yaml", SUITE)
    make_sparse(workplace.path / "p.txt")

    outcome = workplace.run("plan", "suite=s", "workload.data=p.txt", prefix=LIMITS)

    assert (outcome.code, "p.txt is larger than the limit" in outcome.output) == (2, True), outcome.output


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("workload.rows: 2000000000", "a cell may have 1,000,000"),
        ("workload.phases: [{rows: 2000000000}]", "a cell may have 1,000,000"),
        ("workload.phases: [{repeat: 2000000000}]", "a cell may have 1,000,000"),
        ("workload.data: {generator: tokens, length: 2000000000}", "the limit is 50,000,000"),
        ("cluster.nodes: 2000000000", "at most 4096"),
        ("cluster.gpus: 2000000000", "at most 128"),
    ],
)
def test_an_absurd_count_is_refused(workplace, setting, message):
    workplace.write("suites/s.yaml", f"set: {{model: smollm, {setting}}}")

    outcome = workplace.run("plan", "suite=s", prefix=LIMITS)

    assert (outcome.code, message in outcome.output) == (2, True), outcome.output

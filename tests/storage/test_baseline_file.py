"""The file that `accept` writes. stored/baseline-1.json is a sample of format 1, and must always open."""

import shutil
from pathlib import Path

import pytest
from gated_runs import GatedProject, judgements

from matrixrun.core.errors import ConfigError
from matrixrun.storage.baseline_file import read_baseline, write_baseline

SAMPLE = Path(__file__).parent / "stored/baseline-1.json"
SUITE = """
    set:
      model: {id: org/model, heads: 8, kv_heads: 8, layers: 2, head_dim: 8, weights: 1MiB, dtype: bfloat16}
      workload: {data: [{prompt: q, expected: "4"}], score: exact}
      gates.ttft_p99.max_rise: 5%
    matrix: {vars.v: [a, b]}
"""


def measure(vars, round, wrong=(3, 50)):
    return {"rows": [number not in wrong for number in range(1, 101)], "ttft_p99": 0.25}


def test_the_sample_is_written_back_byte_for_byte(tmp_path):
    ((suite, cells),) = read_baseline(SAMPLE).items()
    write_baseline(tmp_path / "copy.json", suite, dict(reversed(cells.items())))
    assert (tmp_path / "copy.json").read_bytes() == SAMPLE.read_bytes()


def test_the_sample_still_has_the_same_cells_rows_workload_and_hardware(tmp_path):
    project = GatedProject(tmp_path, SUITE)
    shutil.copy(SAMPLE, tmp_path / "old.json")
    run = project.run(
        lambda vars, round: measure(vars, round, (3, 50) if vars["v"] == "a" else range(1, 13)),
        "baseline=old.json",
    )
    same, worse = judgements(run).values()
    assert [(gate.state, gate.baseline) for gate in same.gates] == [("passed", 0.98), ("passed", 0.25)]
    assert worse.gates[0].turned_wrong == (1, 2, *range(4, 13))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_copy_that_an_editor_saved_reads_the_same(tmp_path, encoding):
    (tmp_path / "saved.json").write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    assert read_baseline(tmp_path / "saved.json") == read_baseline(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ('"format": 1', '"format": 2', "has format 2, and this matrixrun reads up to format 1"),
        ('"format": 1', '"format": "1"', "no format number"),
        ('"count": 100', '"count": 200', "200 rows cannot take 13 bytes"),
        ('"ttft_p99": 0.25', '"ttft_p99": "fast"', "not a baseline"),
        ('  "format"', '<<<<<<< HEAD\n  "format"', r"not a baseline.*line \d+"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, old, new, text):
    assert old in SAMPLE.read_text()
    (tmp_path / "bad.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=text):
        read_baseline(tmp_path / "bad.json")

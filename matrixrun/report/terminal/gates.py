"""Renders the summary's section on gates: each gated metric beside its baseline."""

from matrixrun.report.findings import Findings
from matrixrun.report.gates import describe_gate
from matrixrun.report.terminal import lines
from matrixrun.report.terminal.screen import Line
from matrixrun.results.run import Run

_MAX_CELLS = 50
_STYLES = {"failed": lines.RED, "error": lines.RED, "noisy": "yellow", "new": "cyan", "passed": "green"}


def gate_lines(run: Run, findings: Findings) -> list[Line]:
    cells, output = findings.gated, []
    for record, gates in cells[:_MAX_CELLS]:
        output += lines.paragraph(lines.display_name(run, record.cell), "dim")
        for gate in gates:
            word = gate.state.upper() if gate.is_red else gate.state
            output += lines.status_paragraph(word, _STYLES[gate.state], describe_gate(gate))
    if len(cells) > _MAX_CELLS:
        output += lines.paragraph(f"... and {len(cells) - _MAX_CELLS:,} more, in results.json", "dim")
    return output

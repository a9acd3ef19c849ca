"""Combines the template, stylesheet, scripts and data into report.html."""

import base64
import datetime
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from matrixrun.core.masking import Secrets
from matrixrun.core.plural import plural
from matrixrun.report import describe
from matrixrun.report.changes import change_details
from matrixrun.report.commands import cell_commands, run_command
from matrixrun.report.findings import Findings, failure_rate
from matrixrun.report.gates import gate_text
from matrixrun.report.html.data import page_data
from matrixrun.report.html.statuses import get_status
from matrixrun.report.text import clean_text, format_duration, shorten
from matrixrun.results.run import Run

FILE = "report.html"
_HERE = Path(__file__).parent
_SCRIPTS = ("base", "filters", "matrix", "charts", "tracks", "timeline", "answers", "cell", "navigation")
# Matches one comparison in an explanation, such as `parallel.tp>=2`.
_COMPARISON = re.compile(r"""(?<!\S)([\w.]+[<>]?=(?:'[^']*'|"[^"]*"|\S*[^\s,;]))""")


def render_page(
    run: Run, judged: describe.JudgedCells, findings: Findings, folder: Path, secrets: Secrets
) -> bytes:
    import jinja2

    style, script = _read_asset("page.css"), "\n".join(_read_asset(f"{name}.js") for name in _SCRIPTS)
    data = page_data(run, judged, folder, secrets)
    numbers = {key: number for number, key in enumerate(run.records)}
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "text": _display_text,
        "plural": plural,
        "duration": format_duration,
        "terms": _COMPARISON.split,
    }
    page = environment.from_string(_read_asset("page.html")).render(
        run=run,
        findings=findings,
        suites=", ".join(suite.name for suite in run.started.suites),
        started=datetime.datetime.fromtimestamp(run.started.time, datetime.UTC),
        gpus=sum(len(node.gpus) for node in run.started.nodes),
        command=run_command(run),
        shown=len(data["cells"]),
        charts=data["charts"],
        gate_text=gate_text,
        get_status=get_status,
        failure_rate=failure_rate,
        is_web_link=describe.is_web_link,
        cell_name=lambda record: describe.display_name(run, record.cell),
        cell_number=lambda record: numbers[record.cell.key],
        cell_commands=lambda record: cell_commands(run, record.cell),
        change_details=lambda group: change_details(run, group.records),
        group_evidence=lambda group: describe.verdict_details(group.judgement, Path()),
        # The policy allows no fetches and only this style and script, so injected markup could not run.
        policy=f"default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; "
        f"style-src {_csp_hash(style)}; script-src {_csp_hash(script)}",
        style=style,
        script=script,
        data=_script_safe_json(data),
    )
    return page.encode()


def _read_asset(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")


def _display_text(text: str, limit: int = 1500) -> str:
    return clean_text(shorten(text, limit))


def _csp_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _script_safe_json(data: Any) -> str:
    """Encode as JSON with `<` escaped, so that no text can close the enclosing script element."""
    return json.dumps(data, separators=(",", ":"), check_circular=False).replace("<", "\\u003c")

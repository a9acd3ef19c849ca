"""Puts the template, the style, the scripts and the data together."""

import base64
import datetime
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from matrixrun.core.masking import Secrets
from matrixrun.core.plural import plural
from matrixrun.judge.run import Run
from matrixrun.report import account
from matrixrun.report.commands import rerun_command, run_command
from matrixrun.report.findings import Findings, failure_rate
from matrixrun.report.lines import name_of
from matrixrun.report.page.data import page_data
from matrixrun.report.page.looks import look_of
from matrixrun.report.text import clean, duration, shorten

FILE = "report.html"
_HERE = Path(__file__).parent
_SCRIPTS = ("base.js", "matrix.js", "timeline.js", "cell.js")
# One comparison in an explanation, such as `parallel.tp>=2`.
_TERM = re.compile(r"""(?<!\S)([\w.]+[<>]?=(?:'[^']*'|"[^"]*"|\S*[^\s,;]))""")


def render_page(
    run: Run, judged: account.Judged, findings: Findings, folder: Path, secrets: Secrets
) -> bytes:
    import jinja2

    style, script = _read("page.css"), "\n".join(map(_read, _SCRIPTS))
    data = page_data(run, judged, folder, secrets)
    numbers = {key: number for number, key in enumerate(run.records)}
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"text": _text, "plural": plural, "duration": duration, "terms": _TERM.split}
    page = environment.from_string(_read("page.html")).render(
        run=run,
        findings=findings,
        suites=", ".join(suite.name for suite in run.started.suites),
        started=datetime.datetime.fromtimestamp(run.started.time, datetime.UTC),
        gpus=sum(len(node.gpus) for node in run.started.nodes),
        command=run_command(run),
        shown=len(data["cells"]),
        look_of=look_of,
        failure_rate=failure_rate,
        is_web_link=account.is_web_link,
        name_of=lambda record: name_of(run, record.cell),
        number_of=lambda record: numbers[record.cell.key],
        rerun_of=lambda record: rerun_command(run, record.cell),
        evidence_of=lambda group: account.evidence(group.judgement, Path()),
        # Nothing is fetched, and only these two run: were any text taken for markup, it could do nothing.
        policy=f"default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; "
        f"style-src {_hash(style)}; script-src {_hash(script)}",
        style=style,
        script=script,
        data=_json(data),
    )
    return page.encode()


def _read(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")


def _text(text: str, limit: int = 1500) -> str:
    return clean(shorten(text, limit))


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _json(data: Any) -> str:
    """Without a `<`, nothing in it can end the script element that holds it."""
    return json.dumps(data, separators=(",", ":"), check_circular=False).replace("<", "\\u003c")

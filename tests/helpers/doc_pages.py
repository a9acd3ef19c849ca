"""The manual's pages, split into their examples.

A page marks them like this:
- `# suites/x.yaml` as a block's first line: the block is that file.
- `<!-- run -->` above a block: it is run. Others are loaded, parsed or planned.
- `<!-- not tested: WHY -->` above a block: it is left out.
- `# exits N` at the end of a command: its exit code.
- CAPITALS or `…` in a command: the reader fills that in, so the command is only parsed.
"""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
_FENCED = re.compile(
    r"^(?: *<!-- (?P<mark>run|not tested)\b[^\n]*-->\n+)?"
    r"(?P<fence> *`{3,})(?P<language>\w*)[^\n`]*\n(?P<text>.*?)^(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)
_COMMAND = re.compile(r"(?:\$ |- (?:run: )?)?(?:[A-Z_]+=\S+ )*(?:\S*/bin/)?(matrixrun .*)")


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    runs: bool

    @property
    def file(self):
        """The project's file that its first line names, as in `# suites/example.yaml`."""
        match = re.match(r"# ([\w./-]+\.(?:ya?ml|py))\b", self.text)
        return match and match[1]

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        return [match[1] for line in lines if (match := _COMMAND.match(line.strip()))]


def blocks(page):
    return [
        Block(match["language"], textwrap.dedent(match["text"]), runs=match["mark"] == "run")
        for match in _FENCED.finditer(page.read_text())
        if match["mark"] != "not tested"
    ]


def exit_code(command):
    match = re.search(r"# exits (\d+)$", command)
    return int(match[1]) if match else 0


def prose(page):
    return _FENCED.sub("", page.read_text())


def arguments(command):
    """Return the arguments that a shell would pass to matrixrun."""
    lexer = shlex.shlex(re.sub(r"\s#.*", "", command), posix=True, punctuation_chars="|&;<>")
    lexer.whitespace_split, lexer.commenters = True, ""
    words = list(lexer)[1:]
    return words[: next((at for at, word in enumerate(words) if not word.strip("|&;<>")), len(words))]

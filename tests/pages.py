"""The manual's pages, taken apart into their examples."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_FENCED = re.compile(r"^( *)(`{3,})(\w*)\n(.*?)^\1\2$", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"(?:\$ |- (?:run: )?)?(?:[A-Z_]+=\S+ )*(?:\S*/bin/)?(matrixrun .*)")


@dataclass(frozen=True)
class Block:
    language: str
    text: str

    @property
    def file(self):
        """The project's file that its first line names, as in `# suites/example.yaml`."""
        named = re.match(r"# ([\w./-]+\.(?:ya?ml|py))\b", self.text)
        return named and named[1]

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        return [found[1] for line in lines if (found := _COMMAND.match(line.strip()))]


def blocks(page):
    return [Block(found[3], textwrap.dedent(found[4])) for found in _FENCED.finditer(page.read_text())]


def prose(page):
    return _FENCED.sub("", page.read_text())


def arguments(command):
    """What a shell would give matrixrun."""
    lexer = shlex.shlex(re.sub(r"\s#.*", "", command), posix=True, punctuation_chars="|&;<>")
    lexer.whitespace_split, lexer.commenters = True, ""
    words = list(lexer)[1:]
    return words[: next((at for at, word in enumerate(words) if not word.strip("|&;<>")), len(words))]

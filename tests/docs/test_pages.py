"""What the manual shows must work."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from pages import PAGES, ROOT, arguments, blocks, prose
from project import MATRIXRUN, Project

import matrixrun
from matrixrun.cli.arguments import parser_of
from matrixrun.cli.commands import COMMANDS
from matrixrun.cli.main import main, take_command
from matrixrun.config.schema import suite_schema
from matrixrun.config.search import list_options
from matrixrun.config.suite import SUITE_FIELDS

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
DATA = {
    "png": b"\x89PNG\r\n\x1a\n",
    "jpg": b"\xff\xd8\xff",
    "txt": b"Hello\n",
    "csv": b"prompt,expected\nHello,there\n",
    "jsonl": b'{"prompt": "Hello", "expected": "there"}\n',
}
PLACEHOLDER = re.compile(r"^\[|\.\.\.|…|(?<![\w.])[A-Z]{2,}(?![\w=./-])|\$")


@pytest.fixture
def project(page, tmp_path, monkeypatch):
    """The files that the page shows, each in its first form, and stand-ins for the data that they name."""
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path)
    for block in reversed(blocks(page)):
        if block.file:
            project.write(block.file, block.text)
        for name, suffix in re.findall(rf"(?<![\w./-])(\w[\w/-]*\.({'|'.join(DATA)}))\b", block.text):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(DATA[suffix])
    return project


def is_suite(block):
    if block.file or block.language != "yaml":
        return (block.file or "").startswith("suites/")
    document = yaml.safe_load(block.text)
    return isinstance(document, dict) and document.keys() <= set(SUITE_FIELDS)


@each_page
def test_its_suites_expand_and_meet_the_schema(page, project):
    for block in filter(is_suite, blocks(page)):
        path = project.write(block.file or "suites/excerpt.yaml", block.text)
        # An excerpt may leave out what its cells run.
        whole = block.file or re.search(r"\b(model|command|function|defaults)\b", block.text)

        for device in ("cpu", "cuda"):
            assert matrixrun.load(
                f"suite={path}", f"device={device}", *([] if whole else ["model=smolvlm"])
            ).cells
        document = json.loads(json.dumps(yaml.safe_load(block.text), default=str))
        jsonschema.Draft7Validator(suite_schema()).validate(document)


@each_page
def test_its_commands_parse_and_plan(page, project):
    shown = [command for block in blocks(page) for command in block.commands]
    mentioned = [each.replace("\\|", "|") for each in re.findall(r"`(matrixrun [^`]+)`", prose(page))]
    main(["init"])
    suites = list_options([], project.path)["suite"]

    for command in [*shown, *mentioned]:
        words = arguments(command.replace("\n", " "))
        if {"--help", "--version"} & set(words) or any(word.startswith(("[", "COMMAND")) for word in words):
            continue
        name = take_command(words) or "run"
        if not words and command in mentioned:
            continue
        given = parser_of(name).parse_intermixed_args(words)
        chosen = [word.removeprefix("suite=") for word in words if word.startswith("suite=")]
        is_here = all(suite in suites for each in chosen for suite in each.split(","))
        is_whole = chosen or command in shown
        if name in ("run", "plan") and is_whole and is_here and not any(map(PLACEHOLDER.search, words)):
            options = {"multirun": given.multirun, "only": given.only, "cells": given.cell}
            assert matrixrun.load(*given.overrides, **options).plan().cells, command


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_its_relative_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page

        assert target.exists(), link
        assert not anchor or target.suffix != ".md" or anchor in anchors(target), link


def test_getting_started_runs_from_top_to_bottom(tmp_path):
    project = Project(tmp_path)
    path = f"{Path(MATRIXRUN).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**project.env, "PATH": path, "HF_HUB_OFFLINE": "1"}

    for block in blocks(ROOT / "docs/getting-started.md"):
        if block.file:
            project.write(block.file, block.text)
        for line in block.commands:
            done = subprocess.run(line, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
            assert done.returncode == line.endswith("# exits 1"), f"{line}\n{done.stdout}{done.stderr}"

    cells = json.loads((tmp_path / "reports/latest/results.json").read_text())["cells"]
    assert [cell["verdict"] for cell in cells] == ["xfailed", "passed"]


def test_the_python_examples_run(tmp_path):
    code = "\n".join(
        block.text for block in blocks(ROOT / "docs/python-api.md") if block.language == "python"
    )

    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=Project(tmp_path).env, text=True
    )

    assert "case=command,vars.word=two passed" in output


def test_every_public_name_command_and_flag_is_documented():
    api, commands = ((ROOT / "docs" / name).read_text() for name in ("python-api.md", "commands.md"))
    flags = {
        max(a.option_strings, key=len) for n in COMMANDS for a in parser_of(n)._actions if a.option_strings
    }

    assert [name for name in matrixrun.__all__ if f"`{name}`" not in api] == []
    assert [name for name in COMMANDS if f"`matrixrun {name}" not in commands] == []
    assert [flag for flag in flags if flag not in commands] == []

"""Tests the manual's examples. tests/helpers/doc_pages.py says how a page marks its examples."""

import ast
import contextlib
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jsonschema
import pytest
import yaml
from doc_pages import PAGES, ROOT, arguments, blocks, exit_code, prose
from omegaconf import OmegaConf
from project import MATRIXRUN, Project

import matrixrun
from matrixrun.cell.driver import Driver
from matrixrun.cli.arguments import build_parser
from matrixrun.cli.commands import COMMANDS
from matrixrun.cli.main import main, pop_command
from matrixrun.config import keys
from matrixrun.config.causes import load_causes
from matrixrun.config.schema import rules_schema, suite_schema
from matrixrun.config.suite import SUITE_FIELDS

for_all_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
DATA = {
    "png": b"\x89PNG\r\n\x1a\n",
    "jpg": b"\xff\xd8\xff",
    "txt": b"Hello\n",
    "csv": b"prompt,expected\nHello,there\n",
    "jsonl": b"".join(b'{"question": "%d and 0?", "answer": "#### %d"}\n' % (n, n) for n in range(9)),
}
PLACEHOLDER = re.compile(r"^\[|\.\.\.|…|(?<![\w.])[A-Z][A-Z_]+(?![\w=./-])|\$(?!\{)|^<.*>$")
FILE_NAME = re.compile(r".*\.(py|ya?ml|jsonl?|html|xml|md|log|txt)")


@pytest.fixture
def project(page, tmp_path, monkeypatch, capsys):
    """The files that the page shows, each in its first form, and stand-ins for the data that they name."""
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path)
    for block in reversed(blocks(page)):
        if block.file:
            project.write(block.file, block.text)
        for name, suffix in re.findall(rf"(?<![\w./-])(\w[\w/-]*\.({'|'.join(DATA)}))\b", block.text):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(DATA[suffix])
    main(["init"])
    capsys.readouterr()
    yield project
    # Loading a suite imports the page's plugins into this process, where later tests would find them.
    for name in re.findall(r'register_new_resolver\("(\w+)"', page.read_text()):
        OmegaConf.clear_resolver(name)
    for name in [name for name in sys.modules if name.partition(".")[0] == "hydra_plugins"]:
        del sys.modules[name]


def as_suite(block):
    """The text of the suite that a block is, or is a part of."""
    if block.file or block.language != "yaml":
        return block.text if (block.file or "").startswith("suites/") else None
    document = yaml.safe_load(block.text)
    roots = {str(name).partition(".")[0] for name in document} if isinstance(document, dict) else {None}
    if roots <= set(SUITE_FIELDS):
        return block.text
    return f"set:\n{textwrap.indent(block.text, '  ')}" if roots <= keys.ROOTS else None


def meets(schema, text):
    jsonschema.Draft7Validator(schema).validate(json.loads(json.dumps(yaml.safe_load(text), default=str)))


@for_all_pages
def test_a_pages_suites_expand_and_meet_the_schema(page, project):
    for block in blocks(page):
        if text := as_suite(block):
            path = project.write(block.file or "suites/excerpt.yaml", text)
            # An excerpt may leave out what its cells run.
            whole = block.file or re.search(r"(?m)\b(model|command|function|defaults):", text)
            rest = [] if whole else ["model=smolvlm"]

            for device in ("cpu", "cuda"):
                assert matrixrun.load(f"suite={path}", f"device={device}", *rest).cells
            meets(suite_schema(), text)


@for_all_pages
def test_a_pages_other_files_load(page, project):
    parsers = {"python": ast.parse, "yaml": lambda text: list(yaml.compose_all(text)), "json": json_values}
    for block in blocks(page):
        parsers.get(block.language, str)(block.text)
        if found := re.fullmatch(r"conf/(\w+)/(.+)\.ya?ml", block.file or ""):
            project.write(block.file, block.text)
            group, option = found.groups()
            if group in keys.GROUPS:
                chosen = {"model": "smolvlm", group: option}
                assert matrixrun.load(*(f"{key}={value}" for key, value in chosen.items())).cells
            elif group == "known_issues":
                assert matrixrun.load("suite=example").cells
                meets(rules_schema(), block.text)
            elif group == "causes":
                assert load_causes([project.path / "conf"])


def json_values(text):
    """Parse JSON or JSON Lines."""
    while text := text.strip():
        text = text[json.JSONDecoder().raw_decode(text)[1] :]


def try_command(words, *, is_whole):
    name = pop_command(words) or "run"
    if not words and not is_whole:
        return
    given = build_parser(name).parse_intermixed_args(words)
    overrides = given.overrides if "multirun" in given else []
    chosen = {text.partition("=")[0] for text in overrides} & {"suite", "model", "command", "function"}
    if (chosen or (is_whole and name in ("run", "plan"))) and not any(map(PLACEHOLDER.search, words)):
        options = {"multirun": given.multirun, "only": given.only, "cells": given.cell}
        assert matrixrun.load(*overrides, **options).plan().cells


@for_all_pages
def test_a_pages_commands_parse_and_plan(page, project):
    shown = [command for block in blocks(page) for command in block.commands]
    mentioned = [text.replace("\\|", "|") for text in re.findall(r"`(matrixrun [^`]+)`", prose(page))]

    for command in dict.fromkeys([*shown, *mentioned]):
        words = arguments(command.replace("\n", " "))
        if {"--help", "--version"} & set(words) or any(word.startswith(("[", "COMMAND")) for word in words):
            continue
        print(command)
        with pytest.raises(matrixrun.ConfigError) if exit_code(command) == 2 else contextlib.nullcontext():
            try_command(words, is_whole=command in shown)


@for_all_pages
def test_the_keys_that_a_page_names_exist(page):
    sections = "|".join(keys.SECTIONS)
    named = re.findall(rf"`((?:{sections})(?:\.[a-z_]+)+)[`=:]", prose(page))
    others = {"parallel.replicas.min", "parallel.replicas.max", *(f"pytest.{name}" for name in dir(pytest))}

    assert {name for name in named if not (keys.find(name) or FILE_NAME.fullmatch(name))} <= others


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@for_all_pages
def test_a_pages_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page

        assert target.exists(), link
        assert not anchor or target.suffix != ".md" or anchor in anchors(target), link


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()

    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name}" not in readme] == []


@pytest.mark.ray
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(block.runs for block in blocks(page))], ids=lambda page: page.name
)
def test_a_pages_marked_examples_run_from_top_to_bottom(page, tmp_path):
    project = Project(tmp_path)
    path = f"{Path(MATRIXRUN).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**project.env, "PATH": path, "HF_HUB_OFFLINE": "1"}

    def run(*command, expect=0):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == expect, f"{command[-1]}\n{done.stdout}{done.stderr}"

    for block in blocks(page):
        if block.file:
            project.write(block.file, block.text)
        elif block.runs and block.language == "python":
            run(sys.executable, "-c", block.text)
        elif block.runs:
            for line in block.text.replace("\\\n", " ").splitlines():
                run("sh", "-c", line, expect=exit_code(line))


def test_every_public_name_command_and_flag_is_documented():
    api, commands = ((ROOT / "docs" / name).read_text() for name in ("python-api.md", "commands.md"))
    flags = {
        max(a.option_strings, key=len) for n in COMMANDS for a in build_parser(n)._actions if a.option_strings
    }

    assert [name for name in matrixrun.__all__ if f"`{name}`" not in api] == []
    assert [name for name in COMMANDS if f"`matrixrun {name}" not in commands] == []
    assert [flag for flag in flags if flag not in commands] == []


def test_every_trait_is_documented_with_its_default():
    table = (ROOT / "docs/own-drivers.md").read_text().partition("## Traits")[2]
    rows = re.findall(r"(?m)^\| `(\w+)` \| `([^`]+)` \|", table)

    documented = {name: ast.literal_eval(default) for name, default in rows}
    assert documented == {name: getattr(Driver, name) for name in Driver.__annotations__}

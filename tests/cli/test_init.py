"""Tests `matrixrun init`."""

import json
import re
from pathlib import Path

import jsonschema
import yaml

SUITE, RULES = Path("suites/example.yaml"), Path("conf/known_issues/project.yaml")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def uncommented(text, start):
    return re.sub(r"(?m)^# ?", "", text[text.index(f"# {start}") :])


def test_init_overwrites_nothing(cli):
    cli("init")
    for path in contents():
        path.write_text("mine")
    before = contents()

    code, output, _ = cli("init")

    assert (code, contents()) == (0, before)
    assert output.count("kept") == len(before) == 4


def test_init_neither_hides_a_yml_file_nor_writes_through_a_link(cli):
    for folder in (SUITE.parent, RULES.parent):
        folder.mkdir(parents=True)
    SUITE.with_suffix(".yml").write_text("mine")
    RULES.symlink_to("elsewhere")

    assert cli("init")[0] == 0
    assert not SUITE.exists()
    assert not RULES.exists()


def test_init_names_what_is_in_its_way(cli):
    Path("suites").write_text("a file")

    code, _, errors = cli("init")

    assert code == 3
    assert "suites/example.yaml" in errors


def test_the_commented_examples_load_and_meet_the_schemas_that_their_files_name(cli):
    cli("init")

    for path, start in ((SUITE, "defaults:"), (RULES, "compile_cache_race:")):
        text = path.read_text()
        named = re.match(r"# yaml-language-server: \$schema=(.+)", text)[1]
        schema = json.loads((path.parent / named).read_text())
        jsonschema.validate(yaml.safe_load(text), schema)
        path.write_text(uncommented(text, start))
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)

    cells = json.loads(cli("plan", "suite=example", "parallel=tp2", "parallel.replicas=2", "--json")[1])[
        "cells"
    ]
    assert [cell["rules"] for cell in cells] == [["compile_cache_race"]] * 2


def test_the_suite_of_a_project_with_tests_runs_them_on_the_gpus_of_their_marks(cli):
    Path("tests/unit").mkdir(parents=True)
    Path("tests/unit/test_it.py").write_text(
        "from pytest import mark\n"
        "def test_one(): pass\n"
        "@mark.distributed(num_gpus=2)\ndef test_two(): pass\n"
        "@mark.slow\ndef test_slow(): pass\n"
    )
    cli("init")

    def gpus(*overrides):
        cells = json.loads(cli("plan", "suite=example", *overrides, "--json")[1])["cells"]
        return [(cell["axes"]["pytest.test"].partition("::")[2], len(cell["gpus"])) for cell in cells]

    assert gpus("cluster=l4_x4") == [("test_one", 1), ("test_two", 2), ("test_slow", 1)]
    SUITE.write_text(SUITE.read_text() + uncommented(SUITE.read_text(), "matrix:"))
    jsonschema.validate(
        yaml.safe_load(SUITE.read_text()), json.loads(Path("conf/schema/suite.json").read_text())
    )
    assert gpus("device=cpu") == [("test_one", 0), ("test_two", 0)] * 2


def test_the_tests_of_an_environment_or_a_hidden_folder_are_not_the_projects(cli):
    for name in ("env/pyvenv.cfg", "env/lib/test_a.py", ".tox/test_b.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    cli("init")
    assert "command" in yaml.safe_load(SUITE.read_text())["set"]

"""The typed view of a cell's config, and the table of keys that is derived from it."""

import copy
import dataclasses
import operator
import pickle

import key_tables
import pytest
from suite_project import COMMAND, Project

from matrixrun.config import keys
from matrixrun.config.source_value import SourceValue, Unquoted
from matrixrun.core.cell import lookup
from matrixrun.core.config import CellConfig, Section, _key
from matrixrun.core.errors import ConfigError
from matrixrun.core.key_types import Seconds


@pytest.fixture
def raw(tmp_path):
    overrides = ("parallel.tp=2", "parallel.pp=3", "timeout.total=2m", "resources.gpu_memory=1GiB", "env.A=1")
    return Project(tmp_path).cell(COMMAND, *overrides).config


def test_every_key_reads_the_value_in_the_dict(raw):
    config = CellConfig(raw)

    assert (config.timeout.total, config.resources.gpu_memory, config.env) == (120, 2**30, {"A": "1"})
    assert (config.driver, config.device, config.parallel.world_size) == ("command", "cpu", 6)
    for key in keys.CELL_KEYS:
        # `engine` is a copy in its standard form.
        is_same = operator.eq if key.stem == "engine" else operator.is_
        assert is_same(operator.attrgetter(key.stem)(config), lookup(raw, key.stem)), key.name


@pytest.mark.parametrize(("replicas", "maximum"), [(2, 2), ({"min": 1, "max": 4}, 4)])
def test_replicas_are_a_number_or_a_range(replicas, maximum):
    parallel = CellConfig({"parallel": {"replicas": replicas}}).parallel

    assert parallel.max_replicas == maximum


def test_a_stored_config_that_lacks_a_key_gets_its_default_and_stays_unchanged():
    stored = {"timeout": {"total": None}}
    config = CellConfig(stored)

    assert (config.compile_cache, config.timeout.grace, config.retry.attempts) == ("seeded", 15, 3)
    assert config.timeout.total is None
    assert config.raw is stored
    assert stored == {"timeout": {"total": None}}


def test_entries_that_are_not_keys_are_reachable():
    assert CellConfig({"model": {"shape": {"experts": 8}}}).model.raw["shape"] == {"experts": 8}


def test_a_changed_copy_shares_the_other_sections(raw):
    before = copy.deepcopy(raw)
    changed = CellConfig(raw).with_value("parallel.tp", 4)

    assert changed.raw == {**before, "parallel": {**before["parallel"], "tp": 4}}
    assert changed.raw["model"] is raw["model"]
    assert raw == before


def test_a_view_is_read_only_and_can_be_pickled(raw):
    config = CellConfig(raw)

    with pytest.raises(dataclasses.FrozenInstanceError):
        config.parallel.tp = 4
    assert pickle.loads(pickle.dumps(config)) == config != config.with_value("parallel.tp", 4)


def test_one_field_gives_a_key_its_type_default_schema_and_docs():
    @dataclasses.dataclass(frozen=True, init=False)
    class ServerConfig(Section):
        warmup: Seconds | None = _key(5, "How long to warm up.")  # noqa: RUF009

    (key,) = keys.declared_keys(ServerConfig({}), "server.")

    assert key.type.read(SourceValue(Unquoted("2m"), "s.yaml:1"), key.name) == 120
    with pytest.raises(ConfigError, match=r"s\.yaml:1: server\.warmup must be seconds"):
        key.type.read(SourceValue(Unquoted("soon"), "s.yaml:1"), key.name)
    assert key.type.schema == {"anyOf": [{"type": ["string", "number"]}, {"type": "null"}]}
    assert key_tables.format_row(key) == "| `server.warmup` | `5` | How long to warm up. |\n"


def test_the_tables_in_the_docs_are_up_to_date():
    page = key_tables.PAGE.read_text()

    assert page == key_tables.with_current_tables(page), "run python tests/helpers/key_tables.py"

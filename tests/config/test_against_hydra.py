"""Generated config trees and overrides give the same config here as in Hydra's Compose API.

The generator avoids the deliberate differences that docs/hydra.md lists.
"""

import os
import random

import pytest
import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from suite_project import COMMAND, Project

from matrixrun.config import keys
from matrixrun.core.errors import ConfigError

TREES = int(os.environ.get("HYDRA_TREES", 20))
GROUPS = ("data", "db", "net")
OPTIONS = ("x", "y", "z")
TEMPLATES = (
    "${vars.n}",
    "n-${vars.n}-${vars.items[0]}",
    "${vars.table}",
    "${.label}",
    "${oc.select:db.a,none}",
    "${oc.dict.keys:vars.table}",
    "${oc.dict.values:vars.table}",
    "${oc.decode:'[1, ${vars.n}]'}",
    "${oc.create:{k: ${vars.n}}}",
    "${oc.env:MATRIXRUN_NOT_SET,5}",
    "${vars.${vars.name}}",
    r"\${vars.n}",
)


def body(rng, label):
    values = {
        "label": label,
        **{key: rng.choice([label, 1, 2.5, True, None]) for key in rng.sample("abc", 2)},
    }
    if rng.random() < 0.5:
        values["deep"] = {rng.choice("pq"): label}
    if rng.random() < 0.3:
        values["list"] = [label, rng.randrange(9)]
    if rng.random() < 0.4:
        values[f"ref{rng.randrange(99)}{label}"] = rng.choice(TEMPLATES)
    return values


def with_self(rng, items, overrides=()):
    items = [*items, "_self_"]
    rng.shuffle(items)
    return [*items, *overrides]


def write_tree(project, rng):
    """Write the files, and return the keys of the primary config's groups."""

    def write(name, values, header=None):
        project.write(f"conf/{name}.yaml", (f"# @package {header}\n" if header else "") + yaml.dump(values))

    for group in GROUPS:
        write(f"{group}/base", body(rng, f"{group}_base"))
        for option in OPTIONS:
            write(f"{group}/inner/{option}", body(rng, f"inner_{option}"))
            items = rng.sample(["base", "base@copy", {"optional absent": "x"}], rng.randrange(3))
            if rng.random() < 0.4:
                items.append({rng.choice(["inner", "inner@_here_", "inner@in"]): rng.choice(OPTIONS)})
            header = rng.choice([None] * 5 + ["moved", f"vars.{group}"])
            write(
                f"{group}/{option}", {"defaults": with_self(rng, items), **body(rng, group + option)}, header
            )
    for option in OPTIONS:
        write(f"engine/{option}", {"seed": rng.randrange(9), f"flag_{option}": True})

    listed = {}
    for group in rng.sample(GROUPS, rng.randint(1, 3)):
        key = rng.choice([group] * 3 + [f"{group}@backup", f"{group}@vars.spare"])
        listed[key] = rng.choice([*OPTIONS, *OPTIONS, None, rng.sample(OPTIONS, 2)])
    items = [{key: option} for key, option in listed.items()]
    if rng.random() < 0.3:
        items.append({"engine@vars.draft": rng.choice(OPTIONS)})
    if rng.random() < 0.2:
        items.append(f"{rng.choice(GROUPS)}/base")
    if named := [key for key in GROUPS if isinstance(listed.get(key), str)]:
        items += [{"net/inner@vars.follows": f"${{{rng.choice(named)}}}"}] * rng.randrange(2)

    for option in OPTIONS:
        overrides = [
            {f"override /{key}": rng.choice(OPTIONS)} for key in [*listed, "engine"] if rng.random() < 0.4
        ]
        values = {
            "vars": {"n": rng.randrange(9)},
            "engine": {"seed": 99},
            "db": {"a": f"experiment_{option}"},
        }
        write(
            f"experiment/{option}",
            {"defaults": overrides, **dict(rng.sample(list(values.items()), 2))},
            "_global_",
        )

    variables = {"n": 1, "name": "n", "items": ["a", {"k": 1}, "c"], "table": {"u": 1, "v": "${vars.n}"}}
    defaults = [{"engine": rng.choice(OPTIONS)}, *with_self(rng, items)]
    write("matrixrun", {"defaults": defaults, "vars": variables, rng.choice(GROUPS): {"a": "primary"}})
    return list(listed)


def make_overrides(rng, listed):
    group, option = rng.choice(listed), rng.choice(OPTIONS)
    absent = [name for name in GROUPS if name not in listed]
    choices = [
        [f"{group}={option}", f"{group}=[z,x]", f"~{group}", f"~{group}={option}"],
        [f"+{name}={option}" for name in absent] + [f"+db@extra={option}"],
        [f"+experiment={option}"],
        [f"engine={option}", "engine=[y,x]", "engine.seed=7"],
        [f"{rng.choice(GROUPS)}/inner={option}"],
    ]
    values = [
        [
            "vars.n=5",
            "++vars.added=[1,a]",
            "+vars.more={a:1}",
            "vars.table={u:4}",
            "vars.table.u='${vars.n}'",
        ],
        [
            "vars.items.0=q",
            "vars.items.1.k=2",
            "vars.items.-1=last",
            "vars.items=[w]",
            "vars.items.2='${vars.n}'",
        ],
        ["~vars.table.u", "~vars.table.u=1", "~vars.table.u=2", "++db.deep.p=cli", "data.a=cli", "~db.deep"],
    ]
    return [rng.choice(kind) for kind in (*choices, *values) if rng.random() < 0.3]


def without_empty(value):
    """Drop empty mappings, which a cell has for `engine` even if nothing sets it."""
    if not isinstance(value, dict):
        return value
    entries = {key: without_empty(item) for key, item in value.items()}
    return {key: item for key, item in entries.items() if item != {}}


@pytest.mark.parametrize("seed", range(TREES))
def test_a_generated_tree_composes_as_in_hydra(tmp_path, seed):
    rng, project = random.Random(seed), Project(tmp_path)
    listed = write_tree(project, rng)
    compared = 0
    with initialize_config_dir(str(tmp_path / "conf"), version_base="1.3"):
        while compared < 3:
            overrides = make_overrides(rng, listed) if compared else []
            try:
                expected = OmegaConf.to_container(compose("matrixrun", overrides), resolve=True)
            except (HydraException, OmegaConfBaseException):
                if not overrides:  # The tree itself is wrong, such as with two options for one package.
                    assert project.error(COMMAND).startswith("conf/")
                    return
                expected = None
            try:
                config = project.cell(COMMAND, *overrides).config
            except ConfigError:  # Where Hydra refuses an override, matrixrun may be more lenient.
                if expected is not None:
                    raise
            if expected is not None:
                found = {key: config[key] for key in config.keys() - (keys.ROOTS - {"vars", "engine"})}
                assert without_empty(found) == without_empty(expected), overrides
                compared += 1

"""JSON Schemas of suites and of rule files, for editors. They refuse nothing that the loader accepts."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_args

from matrixrun.cause.cause import KINDS
from matrixrun.config import keys, rules
from matrixrun.config.conditions import HARDWARE
from matrixrun.config.suite import CASE_FIELDS, SUITE_FIELDS
from matrixrun.config.values import COUNT, SWITCH, TEXT, choice, optional
from matrixrun.core.rule import Action

Schema = Mapping[str, Any]

_EMPTY: Schema = {"enum": [None, []]}
_LATER = {"type": "string", "pattern": r"\$\{|^\?\?\?$"}
# The loader goes by a value's text, so `"2"` is a number to it, and YAML 1.1's `yes` a switch.
_AS_TEXT = {
    "integer": r"^\s*\+?[0-9._]+([eE][-+]?[0-9]+)?\s*$",
    "number": r"^\s*\+?[0-9._]+([eE][-+]?[0-9]+)?\s*$",
    "boolean": "^([Tt][Rr][Uu][Ee]|[Ff][Aa][Ll][Ss][Ee]|[Yy][Ee][Ss]|[Nn][Oo]|[Oo][Nn]|[Oo][Ff][Ff])$",
}
_ANCHORS: Schema = {r"^(x-|\.)": {}}
_NAME = r"[^\s.=,]+"
_BOUNDS = ("parallel.replicas.min", "parallel.replicas.max")
_NAMES = (*sorted({*keys.KEYS, *keys.SECTIONS, *keys.GROUPS}), *_BOUNDS)
_HELP = {
    "description": "What this is for.",
    "set": "Keys that every cell has.",
    "matrix": "Axes: each key with its values. The cells are their product.",
    "exclude": "Conditions. A cell of the product that matches one is dropped.",
    "include": "Rows. Each adds one cell.",
    "adjust": "Changes (`set`) to the cells that match (`when`).",
    "cases": "Small matrices by name, each on top of the suite's own.",
    "known_issues": "Rules by name.",
    "defaults": "A Hydra defaults list: files to extend, and options to choose.",
}


def suite_schema() -> Schema:
    return _document("A matrixrun suite", _block(SUITE_FIELDS, {**_ANCHORS, **_dotted_rules()}))


def rules_schema() -> Schema:
    own = {"defaults": {"description": _HELP["defaults"]}, "known_issues": _ref("rules")}
    by_name = _rules_under(r"(?!x-|defaults$|known_issues(\.|$))")
    return _document("A file of matrixrun rules", _mapping(own, {**_ANCHORS, **by_name, **_dotted_rules()}))


def _document(title: str, root: Schema) -> Schema:
    text = optional(TEXT).schema
    # Which names are paired axes depends on other files, so any name without a dot may be one.
    paired = "^(?!({})$)[\\w-]+$".format("|".join(sorted({*keys.ROOTS, "known_issues"})))
    layouts = {
        "type": "object",
        "additionalProperties": _ref("set"),
        "not": {"additionalProperties": {"not": {"type": "object"}}},
    }
    by_rule: dict[str, Schema] = {r"^known_issues(\.|$)": {}}
    hardware: dict[str, Schema] = {name: {} for name in ("gpu", *HARDWARE)}
    definitions = {
        **{f"key.{name}": _value(name) for name in _NAMES},
        "set": _keys(_key, {"known_issues": _ref("rules")}, _dotted_rules()),
        "row": _keys(_key, {"known_issues": _ref("rules")}, {**_dotted_rules(), paired: text}),
        "matrix": _keys(_axis, {}, {**by_rule, paired: layouts}),
        "when": _one_or_more(_keys(_condition, hardware, {**by_rule, paired: {}})),
        "rule": _rule(),
        "rules": _mapping({}, _rules_under("")),
    }
    draft = "http://json-schema.org/draft-07/schema#"
    return {"$schema": draft, "title": title, **root, "definitions": definitions}


def _block(fields: Iterable[str], patterns: Schema) -> Schema:
    def shape(name: str) -> Schema:
        if name == "cases":
            return {**_mapping({}), "additionalProperties": _block(CASE_FIELDS, {})}
        return {
            "description": optional(TEXT).schema,
            "set": _ref("set"),
            "matrix": _ref("matrix"),
            "exclude": _ref("when"),
            "include": _one_or_more(_ref("row")),
            "adjust": _one_or_more(_mapping({"when": _ref("when"), "set": _ref("set")})),
            "known_issues": _ref("rules"),
        }.get(name, {})

    return _mapping({name: _described(shape(name), _HELP.get(name)) for name in fields}, patterns)


def _rule() -> Schema:
    types = {"kind": choice(*KINDS), "action": choice(*get_args(Action)), "strict": SWITCH, "enabled": SWITCH}
    shapes = {name: _as_written(optional(type).schema) for name, type in types.items()}
    shapes |= {"when": _ref("when"), "set": _ref("set")}
    fields = {name: _described(shapes.get(name, {}), help) for name, help in rules.FIELDS.items()}
    return _mapping(fields, {r"^(when|set|versions)\.": {}})


def _rules_under(prefix: str) -> Schema:
    fields = "|".join(rules.FIELDS)
    return {f"^{prefix}{_NAME}$": _ref("rule"), rf"^{prefix}{_NAME}\.({fields})(\.|$)": {}}


def _dotted_rules() -> Schema:
    return _rules_under(r"known_issues\.")


def _keys(of: Callable[[str], Schema], more: Schema, patterns: Schema, prefix: str = "") -> Schema:
    """The keys that start with `prefix`, dotted or nested. `of` gives the schema of a key's value."""
    names = [name for name in _NAMES if name.startswith(prefix)]
    opened = [key for name in names if (key := keys.KEYS.get(name)) and key.is_open]
    return _mapping(
        {**{name.removeprefix(prefix): _described(of(name), _help(name)) for name in names}, **more},
        {**{f"^{re.escape(key.stem.removeprefix(prefix))}\\..": {} for key in opened}, **patterns},
    )


def _value(name: str) -> Schema:
    if name in _BOUNDS:
        return _as_written(COUNT.schema)
    if (key := keys.KEYS.get(name)) and not key.is_open:
        return _as_written(key.type.schema)
    if key and key.default != {}:
        return {}
    inner = {"anyOf": [{"type": "object"}, _EMPTY]} if key else _keys(_key, {}, {}, f"{name}.")
    return {"anyOf": [inner, TEXT.schema]} if name in keys.GROUPS else inner


def _key(name: str) -> Schema:
    return _ref(f"key.{name}")


def _axis(name: str) -> Schema:
    nested = [_keys(_axis, {}, {}, f"{name}.")] if any(n.startswith(f"{name}.") for n in _NAMES) else []
    return {"anyOf": [_one_or_more(_key(name)), *nested]}


def _condition(name: str) -> Schema:
    if name not in keys.SECTIONS:
        return {}
    return {"anyOf": [_keys(_condition, {}, {}, f"{name}."), {"not": {"type": "object"}}]}


def _help(name: str) -> str | None:
    if name in keys.GROUPS:
        return f"An option in conf/{name}/, or the keys under `{name}`."
    return keys.KEYS[name].help if name in keys.KEYS else None


def _as_written(schema: Schema) -> Schema:
    """A type's schema, which also takes an interpolation, and its own values in quotes, at any depth."""
    if "anyOf" in schema:
        return {
            "anyOf": [each if each == {"type": "null"} else _as_written(each) for each in schema["anyOf"]]
        }
    own = dict(schema)
    if "items" in own:
        own["items"] = _as_written(own["items"])
    if "properties" in own:
        own["properties"] = {name: _as_written(each) for name, each in own["properties"].items()}
    types = own.get("type", ())
    if "string" in types and "pattern" not in own:
        return {**own, **TEXT.schema}
    if not own:
        return own
    quoted = [{"type": "string", "pattern": text} for type, text in _AS_TEXT.items() if type in types]
    return {"anyOf": [own, *quoted, _LATER]}


def _mapping(properties: Schema, patterns: Schema | None = None) -> Schema:
    """A section may be left empty, as `set:` or `set: []`."""
    return {
        "type": ["object", "null", "array"],
        "maxItems": 0,
        "properties": properties,
        "patternProperties": patterns or {},
        "additionalProperties": False,
    }


def _one_or_more(item: Schema) -> Schema:
    return {"anyOf": [{"type": "array", "items": item}, item]}


def _described(schema: Schema, help: str | None) -> Schema:
    return {"description": help, **schema} if help else schema


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}

"""JSON Schemas of suites and rule files, for editors. They accept everything that the loader accepts."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, get_args

from matrixrun.config import keys, rules
from matrixrun.config.conditions import HARDWARE_KEYS
from matrixrun.config.suite import CASE_FIELDS, SUITE_FIELDS
from matrixrun.config.value_types import BOOLEAN, COUNT, TEXT, choice, list_of, optional
from matrixrun.core.cause import KINDS
from matrixrun.core.pytest_marks import MARKS
from matrixrun.core.rule import Action

Schema = Mapping[str, Any]

_EMPTY: Schema = {"enum": [None, []]}
_DEFERRED = {"type": "string", "pattern": r"\$\{|^\?\?\?$"}
# The loader reads a value's text, so it accepts `"2"` as a number and YAML 1.1's `yes` as a boolean.
_QUOTED_PATTERNS = {
    "integer": r"^\s*\+?[0-9._]+([eE][-+]?[0-9]+)?\s*$",
    "number": r"^\s*\+?[0-9._]+([eE][-+]?[0-9]+)?\s*$",
    "boolean": "^([Tt][Rr][Uu][Ee]|[Ff][Aa][Ll][Ss][Ee]|[Yy][Ee][Ss]|[Nn][Oo]|[Oo][Nn]|[Oo][Ff][Ff])$",
}
_ANCHOR_KEYS: Schema = {r"^(x-|\.)": {}}
_RULE_NAME = r"[^\s.=,]+"
_REPLICA_BOUNDS = ("parallel.replicas.min", "parallel.replicas.max")
_ALL_KEYS = (*sorted({*keys.KEYS, *keys.SECTIONS, *keys.GROUPS}), *_REPLICA_BOUNDS)
_FIELD_HELP = {
    "description": "What the suite or the case is for.",
    "set": "Keys that are set in every cell.",
    "matrix": "Axes: each key with its values. The cells are their product.",
    "exclude": "Conditions. A cell of the product that matches one is dropped.",
    "include": "Rows. Each adds one cell.",
    "adjust": "Changes (`set`) to the cells that match (`when`).",
    "cases": "Small matrices by name, each on top of the suite's own.",
    "known_issues": "Rules by name.",
    "defaults": "A Hydra defaults list: files to extend, and options to choose.",
}


def suite_schema(own_groups: Collection[str] = ()) -> Schema:
    patterns = {**_ANCHOR_KEYS, **_dotted_rules(), r"^hydra(\.|$)": {}}
    return _document("A matrixrun suite", _block_schema(SUITE_FIELDS, patterns), own_groups)


def rules_schema(own_groups: Collection[str] = ()) -> Schema:
    properties = {"defaults": {"description": _FIELD_HELP["defaults"]}, "known_issues": _ref("rules")}
    by_name = _rules_under(r"(?!x-|defaults$|known_issues(\.|$))")
    root = _mapping(properties, {**_ANCHOR_KEYS, **by_name, **_dotted_rules()})
    return _document("A file of matrixrun rules", root, own_groups)


def _document(title: str, root: Schema, own_groups: Collection[str]) -> Schema:
    """Complete a root schema with the definitions that it refers to."""
    text = optional(TEXT).schema
    names = ["hydra", *(name for name in own_groups if re.fullmatch(r"[\w-]+", name))]
    # Which names are paired axes depends on other files, so any name without a dot may be one.
    paired_name = "^(?!({})$)[\\w-]+$".format("|".join(sorted({*keys.ROOTS, "known_issues", *names})))
    # A project's groups and their keys, `group/nested`, `group@package`, and an element of a list.
    own: Schema = {rf"^({'|'.join(names)})(\.|$)|^[\w-]+[/@]|\.-?\d+(\.|$)": {}}
    paired_axis = {
        "type": "object",
        "additionalProperties": _ref("set"),
        "not": {"additionalProperties": {"not": {"type": "object"}}},
    }
    rule_overrides: dict[str, Schema] = {r"^known_issues(\.|$)": {}}
    hardware: dict[str, Schema] = {name: {} for name in ("gpu", *HARDWARE_KEYS)}
    nested_rules = {"known_issues": _ref("rules")}
    definitions = {
        **{f"key.{name}": _value_schema(name) for name in _ALL_KEYS},
        "set": _key_mapping(_key_ref, nested_rules, {**own, **_dotted_rules()}),
        "row": _key_mapping(_key_ref, nested_rules, {**own, **_dotted_rules(), paired_name: text}),
        "matrix": _key_mapping(_axis_schema, {}, {**own, **rule_overrides, paired_name: paired_axis}),
        "when": _one_or_more(
            _key_mapping(
                _condition_schema, hardware, {**own, **rule_overrides, **_marks(""), paired_name: {}}
            )
        ),
        "rule": _rule_schema(),
        "rules": _mapping({}, _rules_under("")),
    }
    draft = "http://json-schema.org/draft-07/schema#"
    return {"$schema": draft, "title": title, **root, "definitions": definitions}


def _block_schema(fields: Collection[str], patterns: Schema) -> Schema:
    """Return the schema of a suite or a case."""
    schemas: dict[str, Schema] = {
        "description": optional(TEXT).schema,
        "set": _ref("set"),
        "matrix": _ref("matrix"),
        "exclude": _ref("when"),
        "include": _one_or_more(_ref("row")),
        "adjust": _one_or_more(_mapping({"when": _ref("when"), "set": _ref("set")})),
        "known_issues": _ref("rules"),
    }
    if "cases" in fields:
        schemas["cases"] = {**_mapping({}), "additionalProperties": _block_schema(CASE_FIELDS, {})}
    properties = {name: _with_description(schemas.get(name, {}), _FIELD_HELP[name]) for name in fields}
    return _mapping(properties, patterns)


def _rule_schema() -> Schema:
    kind, action = choice(*KINDS), choice(*get_args(Action))
    types = {"kind": kind, "action": action, "strict": BOOLEAN, "enabled": BOOLEAN}
    schemas = {name: _allow_text_forms(optional(value_type).schema) for name, value_type in types.items()}
    schemas |= {"when": _ref("when"), "set": _ref("set")}
    fields = {name: _with_description(schemas.get(name, {}), help) for name, help in rules.FIELDS.items()}
    return _mapping(fields, {r"^(when|set|versions)\.": {}})


def _rules_under(prefix: str) -> Schema:
    fields = "|".join(rules.FIELDS)
    return {f"^{prefix}{_RULE_NAME}$": _ref("rule"), rf"^{prefix}{_RULE_NAME}\.({fields})(\.|$)": {}}


def _dotted_rules() -> Schema:
    return _rules_under(r"known_issues\.")


def _key_mapping(
    value_schema: Callable[[str], Schema], extra_properties: Schema, patterns: Schema, prefix: str = ""
) -> Schema:
    """Return the schema of a mapping of the keys under `prefix`, whether they are dotted or nested."""
    properties, open_keys = {}, dict[str, Schema]()
    for name in _ALL_KEYS:
        if name.startswith(prefix):
            properties[name.removeprefix(prefix)] = _with_description(value_schema(name), _key_help(name))
            if name in keys.KEYS and keys.KEYS[name].is_open:
                open_keys[rf"^{re.escape(name.removeprefix(prefix))}\.."] = {}
    return _mapping({**properties, **extra_properties}, {**open_keys, **patterns})


def _value_schema(name: str) -> Schema:
    if name in _REPLICA_BOUNDS:
        return _allow_text_forms(COUNT.schema)
    if (key := keys.KEYS.get(name)) and not key.is_open:
        return _allow_text_forms(key.type.schema)
    if key and key.default != {}:
        return {}
    inner = {"anyOf": [{"type": "object"}, _EMPTY]} if key else _key_mapping(_key_ref, {}, {}, f"{name}.")
    return {"anyOf": [inner, list_of(TEXT).schema]} if name in keys.GROUPS else inner


def _key_ref(name: str) -> Schema:
    return _ref(f"key.{name}")


def _axis_schema(name: str) -> Schema:
    has_keys = any(other.startswith(f"{name}.") for other in _ALL_KEYS)
    nested = [_key_mapping(_axis_schema, {}, {}, f"{name}.")] if has_keys else []
    return {"anyOf": [_one_or_more(_key_ref(name)), *nested]}


def _condition_schema(name: str) -> Schema:
    if name not in keys.SECTIONS:
        return {}
    return {
        "anyOf": [
            _key_mapping(_condition_schema, {}, _marks(f"{name}."), f"{name}."),
            {"not": {"type": "object"}},
        ]
    }


def _marks(prefix: str) -> Schema:
    """Return the pattern of a test's marks, if they lie under `prefix`. Only conditions can name them."""
    return {rf"^{re.escape(MARKS.removeprefix(prefix))}(\.|$)": {}} if MARKS.startswith(prefix) else {}


def _key_help(name: str) -> str | None:
    if name in keys.GROUPS:
        return f"An option in conf/{name}/, or the keys under `{name}`."
    return keys.KEYS[name].help if name in keys.KEYS else None


def _allow_text_forms(schema: Schema) -> Schema:
    """Extend a schema to accept interpolations and quoted values, at any depth."""
    if schema in ({}, {"type": "null"}):
        return schema
    if "anyOf" in schema:
        return {"anyOf": [_allow_text_forms(option) for option in schema["anyOf"]]}
    result = dict(schema)
    if "items" in schema:
        result["items"] = _allow_text_forms(schema["items"])
    if "properties" in schema:
        result["properties"] = {key: _allow_text_forms(inner) for key, inner in schema["properties"].items()}
    types = schema.get("type", ())
    if "string" in types and "pattern" not in schema:
        return {**result, **TEXT.schema}
    patterns = [pattern for type_name, pattern in _QUOTED_PATTERNS.items() if type_name in types]
    return {"anyOf": [result, *({"type": "string", "pattern": pattern} for pattern in patterns), _DEFERRED]}


def _mapping(properties: Schema, patterns: Schema | None = None) -> Schema:
    """Return the schema of a closed mapping, which may be left empty as `set:` or `set: []`."""
    return {
        "type": ["object", "null", "array"],
        "maxItems": 0,
        "properties": properties,
        "patternProperties": patterns or {},
        "additionalProperties": False,
    }


def _one_or_more(item: Schema) -> Schema:
    return {"anyOf": [{"type": "array", "items": item}, item]}


def _with_description(schema: Schema, help: str | None) -> Schema:
    return {"description": help, **schema} if help else schema


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}

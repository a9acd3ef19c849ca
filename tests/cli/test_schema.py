import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator
from suite_project import Project

from matrixrun.config import keys
from matrixrun.config.layer import read_layer
from matrixrun.config.schema import rules_schema, suite_schema
from matrixrun.config.source_value import SourceValue
from matrixrun.core.errors import ConfigError

ROOT = Path(__file__).parents[2]
SUITE, RULES = Draft7Validator(suite_schema()), Draft7Validator(rules_schema())
RULE = "issue: 'vllm#1', reason: why"
ECHO = "cases: {only: {set: {command: [echo]}}}\n"
VALUES = [
    "2",
    '"2"',
    "2.0",
    "0.5",
    "0",
    "1e3",
    "true",
    "'yes'",
    "null",
    "20GiB",
    "10m",
    "auto",
    "cold",
    "a:b",
]
VALUES += [
    "cpu",
    "fail",
    "2/4",
    "[]",
    "[oom]",
    "[a, 1]",
    "{}",
    "{a: 1}",
    "{min: 1, max: '2'}",
    "'${retry.attempts}'",
]


def problems(validator, text):
    document = json.loads(json.dumps(yaml.safe_load(text), default=str))
    return [error.message for error in validator.iter_errors(document)]


@pytest.mark.parametrize("kind", ["suite", "rules"])
def test_the_command_prints_a_valid_schema(cli, kind):
    Draft7Validator.check_schema(json.loads(cli("schema", kind)[1]))


def test_the_packaged_files_are_valid():
    for validator, folder in ((SUITE, "suites"), (RULES, "conf/known_issues")):
        found = {path.name: problems(validator, path.read_text()) for path in (ROOT / folder).glob("*.yaml")}
        assert found
        assert not any(found.values()), found


@pytest.mark.parametrize(
    "text",
    [
        "set: {parallel: {tp: 2}, timeout: {total: 5m}, engine: {a: {b: 1}}, env: {A: 1}, vars.a.b: [1]}",
        "set: {model: smolvlm, parallel: tp2, engine: eager, workload: {sampling.seed: 1, checks: {a: 1}}}",
        "set: {parallel.replicas.min: 1, parallel.replicas.max: 2, cluster: {gpus: 2}, compare: {}}",
        "set: {vars.n: 2, parallel.tp: '${vars.n}', retry.kinds: ['${oc.select:vars.no,oom}']}",
        "set:\nmatrix: []\nexclude:\ninclude: {}\nadjust: []\nknown_issues:\ndescription:",
        "x-a: &a {parallel.tp: 2}\n.b: 1\nset: {<<: *a}\ndefaults: [_cpu, {model: smolvlm}, _self_]",
        "matrix: {parallel: {tp: [1, 2], pp: 1}, engine: [eager, default], vars: {a: [1, x]}, start: cold}",
        "matrix: {parallel: [{tp: 2}, tp4], env: [{A: 1}, {A: 2}], command: [[a], [b]], estimate: [null, 1]}",
        "matrix: {layout: {a: {parallel.tp: 4}, plain: }}\nexclude: {layout: a}\ninclude: {layout: a}",
        "exclude: [{parallel: {tp: '>=2'}, case: only, model: [a*], engine.x: null}]",
        "adjust: {when: [{device: cpu}, {suite: s}], set: {engine.enforce_eager: true}}",
        f"known_issues: {{r: {{{RULE}, when: {{gpu: {{name: H*}}, gpu.memory: '>1GiB'}}, strict: no}}}}",
        f"known_issues: {{r: {{{RULE}, expires: 2030-01-01, versions: {{ray: 2.8}}, when.start: cold}}}}",
        f"known_issues.r: {{{RULE}, action: workaround, set: {{env.A: 1}}}}\nknown_issues.r.enabled: false",
        f"known_issues: {{r: {{{RULE}}}}}\nmatrix: {{known_issues.r.enabled: [true, false]}}",
    ],
)
def test_what_the_loader_accepts_is_valid(tmp_path, text):
    assert Project(tmp_path).cells(ECHO + text)
    assert problems(SUITE, ECHO + text) == []


@pytest.mark.parametrize("name", keys.KEYS)
def test_every_value_that_a_key_takes_is_valid(name):
    taken = 0
    for text in VALUES:
        try:
            read_layer({name: SourceValue.from_json(yaml.safe_load(text), "here")})
        except ConfigError:
            continue
        taken += 1
        assert problems(SUITE, f"set: {{{name}: {text}}}") == []
    assert taken


@pytest.mark.parametrize(
    "text",
    [
        "matrx: {}",
        "set: {parallel.tpp: 2}",
        "set: {parallel: {tpp: 2}}",
        "set: {parallel.tp: two}",
        "set: {parallel.tp: 0}",
        "set: {parallel.tp: [1, 2]}",
        "set: {start: hot}",
        "set: {model.needs_gpu: maybe}",
        "set: {timeout: 5}",
        "matrix: {modle: [a, b]}",
        "matrix: {paralel: {tp: [1, 2]}}",
        "matrix: {parallel.tp: [1, two]}",
        "matrix: {layout: {wide: {parallel.tpp: 4}}}",
        "exclude: [{parallel.tpp: 2}]",
        "include: [{parallel.tp: two}]",
        "adjust: [{if: {device: cpu}, set: {start: cold}}]",
        "cases: {a: {sett: {}}}",
        f"known_issues: [{{{RULE}}}]",
        f"known_issues: {{r: {{{RULE}, strikt: false}}}}",
        f"known_issues: {{r: {{{RULE}, action: ignore}}}}",
        f"known_issues: {{r: {{{RULE}, when: {{paralel.tp: 2}}}}}}",
    ],
)
def test_a_typo_is_invalid_to_both(tmp_path, text):
    assert Project(tmp_path).error(text, "command=[echo]")
    assert problems(SUITE, text)


def test_a_file_of_rules_is_checked_like_a_suites_own():
    for form in ("r: {{{}}}", "known_issues: {{r: {{{}}}}}", "x-a: 1\nknown_issues.r: {{{}}}"):
        assert problems(RULES, form.format(f"{RULE}, kind: oom")) == []
        assert problems(RULES, form.format(f"{RULE}, kind: memory"))

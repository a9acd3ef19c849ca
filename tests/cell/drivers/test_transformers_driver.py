"""Real torch on a tiny Llama of random weights, with checks and `compare` from end to end."""

import ast
import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from cell_runner import cell_config
from project import Project

from matrixrun.cell.drivers.transformers.driver import Transformers, _load_model
from matrixrun.cell.drivers.transformers.vllm_arguments import is_vllm_only
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.core.config import CellConfig

pytestmark = pytest.mark.ray

SUITE = """
set:
  driver: transformers
  model.id: tiny
  engine.config:
    {model_type: llama, vocab_size: 1000, hidden_size: 64, intermediate_size: 64, num_hidden_layers: 2,
     num_attention_heads: 4, initializer_range: 0.5}
  workload.data: [{tokens: [5, 6, 7, 8, 9]}, {tokens: [11]}, {tokens: [300, 200]}]
  workload.sampling: {max_tokens: 6, ignore_eos: true}
  retry.attempts: 1
cases:
  same:
    set: {compare: {way: plain}, workload.checks.exact: true}
    matrix:
      way:
        plain: {engine.seed: 0}
        unpadded: {engine.max_num_seqs: 1, engine.enforce_eager: true, engine.quantization: fp8}
        replicas: {parallel.replicas: 2, resources.cpus: 1}
  wrong:
    set: {compare: {engine.config.hidden_act: silu}}
    matrix: {engine.config.hidden_act: [silu, tanh]}
  orphan:
    set: {compare: {engine.seed: 0}}
    matrix: {engine.seed: [0, 1], vars.n: [1, 2]}
    exclude: [{engine.seed: 0, vars.n: 2}]
  sampling:
    set:
      workload.checks.function: own:short
      workload.phases:
        - sampling: {allowed_token_ids: [40, 41]}
        - sampling: {allowed_token_ids: [40, 41], stop_token_ids: [40], min_tokens: 2, max_tokens: 3}
        - {sampling: {temperature: 5, seed: 3}, repeat: 2}
  refused: {set: {workload.checks.function: "own:not_second"}}
  slow: {set: {workload.checks.min_tokens_per_second: 1000000000}}
"""
CHECK_FUNCTIONS = """
def short(row, answer):
    assert len(answer.token_ids) <= 6

def not_second(row, answer):
    return row.tokens != (11,)
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    if not find_spec("transformers"):
        pytest.skip("transformers is not installed")
    project = Project(tmp_path_factory.mktemp("project"))
    project.write("suites/tiny.yaml", SUITE)
    project.write("own.py", CHECK_FUNCTIONS)
    return project.run("suite=tiny", "device=cpu", env={"HF_HUB_OFFLINE": "1"})


def answers(outcome, id):
    stored = (outcome.folder / outcome.cells[id]["attempts"][-1]["log"]).with_suffix("") / "outputs.jsonl"
    return sorted(map(json.loads, stored.read_text().splitlines()), key=lambda answer: answer["row"])


@pytest.mark.engine
def test_seeded_weights_give_the_same_tokens_however_rows_are_batched(outcome):
    assert {outcome.verdicts[f"same,way={way}"] for way in ("plain", "unpadded", "replicas")} == {"passed"}
    found = answers(outcome, "same,way=replicas")
    assert [(a["prompt_tokens"], len(a["token_ids"]), a["replica"]) for a in found] == [
        (5, 6, 0),
        (1, 6, 1),
        (2, 6, 0),
    ]
    assert len({a["text"] for a in found}) == 3
    assert "ignores vLLM's enforce_eager" in outcome.log("same,way=unpadded")


@pytest.mark.engine
def test_a_wrong_activation_passes_every_check_and_fails_the_comparison(outcome):
    cell = outcome.cells["wrong,engine.config.hidden_act=tanh"]
    assert (cell["verdict"], cell["attempts"][0]["cause"]) == ("failed", None)
    assert "Mismatch: row 1 ('5 token ids from 5'): expected" in cell["reason"]


@pytest.mark.engine
def test_a_missing_baseline_is_an_error(outcome):
    cell = outcome.cells["orphan,engine.seed=1,vars.n=2"]
    assert cell["verdict"] == "error"
    assert "the baseline case=orphan,engine.seed=0,vars.n=2 is not in this run" in cell["reason"]


@pytest.mark.engine
def test_sampling_means_what_it_does_to_vllm(outcome):
    assert outcome.verdicts["sampling"] == "passed", outcome.output
    found = answers(outcome, "sampling")
    assert {token for answer in found[:3] for token in answer["token_ids"]} == {40, 41}
    ends = {(tuple(a["token_ids"]), a["text"], a["finish_reason"]) for a in found[3:6]}
    assert ends <= {((41, 41, 40), "41 41", "stop"), ((41, 41, 41), "41 41 41", "length")}
    sampled, again, greedy = (
        [answer["token_ids"] for answer in part]
        for part in (found[6:9], found[9:], answers(outcome, "same,way=plain"))
    )
    assert sampled == again != greedy


@pytest.mark.engine
def test_a_users_function_and_a_bound_fail_their_cells(outcome):
    assert (
        "function: row 2 ('1 token ids from 11'): own:not_second returned False"
        in outcome.cells["refused"]["reason"]
    )
    assert "expected tokens_per_second of at least" in outcome.cells["slow"]["reason"]
    assert (outcome.verdicts["refused"], outcome.verdicts["slow"]) == ("failed", "failed")


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"engine": {"config": {"hidden_size": 8}}}, "with a model_type"),
        ({"engine": {"config": {"model_type": "llama"}}}, "reads no text"),
        ({"workload": {"sampling": {"structured_outputs": {"regex": "a"}}}}, "no sampling parameter"),
        ({"workload": {"data": [{"prompt": "a", "adapter": "random"}]}}, "applies no adapters"),
    ],
)
def test_unsupported_settings_are_refused_by_validate(changes, problem):
    with pytest.raises(WorkloadError, match=problem):
        Transformers().validate(cell_config(**changes))


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_model_class_from_remote_code_is_refused_without_a_prompt(tmp_path, monkeypatch, load_format):
    prompts = []
    monkeypatch.setattr("builtins.input", lambda prompt: prompts.append(prompt) or "n")
    config = {"model_type": "vit", "auto_map": {"AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    cell = CellConfig(cell_config(engine={"load_format": load_format}))
    with pytest.raises(ValueError, match="trust_remote_code"):
        _load_model(cell, str(tmp_path), "cpu")
    assert prompts == []


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_every_argument_of_the_installed_vllm_is_ignored_unless_transformers_has_it_too():
    source = Path(find_spec("vllm").origin).with_name("engine") / "arg_utils.py"
    (body,) = (
        node.body for node in ast.parse(source.read_bytes()).body if getattr(node, "name", "") == "EngineArgs"
    )
    names = {field.target.id for field in body if isinstance(field, ast.AnnAssign)}
    assert "block_size" in names
    assert {name for name in names if not is_vllm_only(name)} <= {"trust_remote_code", "quantization_config"}
    assert not is_vllm_only("attn_implementaton")

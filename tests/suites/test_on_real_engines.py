"""The packaged suites, and planted faults, on real engines with small models."""

from collections import Counter
from importlib.util import find_spec

import pytest
from project import Project

pytestmark = [
    pytest.mark.engine,
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed"),
]

PLANTED = """
defaults: [_cpu, _self_]
set:
  model: distilgpt2
  workload.sampling.max_tokens: 12
  compare: {fault: reference}
matrix:
  fault:
    reference: {driver: transformers}
    none: {driver: vllm}
    worker: {engine.worker_cls: planted.Worker}
    plugin: {vars.plugin: true}
"""
FAULTS = '''
import json, os


def __getattr__(name):
    if name != "Worker":
        raise AttributeError(name)
    from vllm.v1.worker.cpu_worker import CPUWorker

    class Worker(CPUWorker):
        """Loads two layers in the wrong order."""

        def load_model(self, **options):
            super().load_model(**options)
            layers = self.get_model().transformer.h
            layers[1].mlp, layers[4].mlp = layers[4].mlp, layers[1].mlp

    return Worker


def plugin():
    """Gives every token the first position."""
    if json.load(open(os.environ["MATRIXRUN_CELL"]))["vars"].get("plugin"):
        from vllm.model_executor.models.gpt2 import GPT2Model

        forward = GPT2Model.forward
        GPT2Model.forward = lambda self, ids, positions, *rest: forward(self, ids, positions * 0, *rest)
'''


@pytest.mark.parametrize(
    ("suite", "verdicts"),
    [
        ("text", {"passed": 4, "xfailed": 1}),
        ("structured", {"passed": 2, "skipped": 4}),
        ("lora", {"passed": 1, "xfailed": 1, "skipped": 4}),
        ("embed", {"passed": 5, "skipped": 3}),
        ("long_batches", {"passed": 2, "xfailed": 1, "skipped": 3}),
        ("features", {"passed": 4}),
        ("transformers", {"passed": 4}),
        ("distributed", {"passed": 4, "skipped": 2}),
    ],
)
def test_a_packaged_suite_passes_on_a_cpu(tmp_path, suite, verdicts):
    outcome = Project(tmp_path).run(f"suite={suite}", "device=cpu", "leaks=fail", timeout=1500)
    assert (outcome.code, Counter(outcome.verdicts.values())) == (0, verdicts), outcome.output


def test_a_feature_that_is_off_is_red_although_the_answers_are_right(tmp_path):
    off = ("engine.enable_prefix_caching=false", "engine.speculative_config=null")
    outcome = Project(tmp_path).run("suite=features", "device=cpu", *off, timeout=1500)

    assert (outcome.code, len(outcome.cells)) == (1, 4), outcome.output
    expected = {
        "prefix_cache": ("failed", "prefix_cache_hit_rate"),
        "speculation": ("error", "speculative_acceptance_rate"),
    }
    for cell in outcome.cells.values():
        verdict, metric = expected[cell["axes"]["case"]]
        assert (cell["verdict"], [attempt["ending"] for attempt in cell["attempts"]]) == (verdict, ["passed"])
        assert metric in cell["reason"]


def test_faults_that_keep_the_shape_are_caught_by_the_reference(tmp_path):
    project = Project(tmp_path)
    project.write("suites/planted.yaml", PLANTED)
    project.write("planted.py", FAULTS)
    project.write("planted-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: planted\nVersion: 1\n")
    project.write(
        "planted-1.dist-info/entry_points.txt", "[vllm.general_plugins]\nplanted = planted:plugin\n"
    )
    outcome = project.run("suite=planted", "device=cpu", timeout=1500)

    assert [outcome.verdicts[f"fault={name}"] for name in ("reference", "none")] == ["passed"] * 2, (
        outcome.output
    )
    for cell in (outcome.cells[f"fault={name}"] for name in ("worker", "plugin")):
        assert (cell["verdict"], [attempt["cause"] for attempt in cell["attempts"]]) == ("failed", [None])
        assert "Mismatch: row " in cell["reason"]


def test_transformers_sees_images_and_names_classes(tmp_path):
    project = Project(tmp_path)
    project.write(
        "suites/reference.yaml",
        """
        set: {driver: transformers, engine.dtype: float32}
        cases:
          vision: {set: {model: smolvlm, workload: vision}}
          classify:
            set:
              model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
              workload.task: classify
              workload.data: [{prompt: I love it., expected: positive}, {prompt: Awful., expected: negative}]
        """,
    )
    outcome = project.run("suite=reference", "device=cpu", timeout=1500)
    assert outcome.verdicts == {"vision": "passed", "classify": "passed"}, outcome.output

"""Tests that `plan` estimates how much sharing GPUs would save a suite that takes them whole."""

import json
from pathlib import Path

import pytest

SUITE = """
set:
  model.id: ./weights
  engine.max_model_len: 512
  estimate: 100s
matrix:
  engine.seed: [1, 2, 3, 4]
"""
LLAMA = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 16,
    "vocab_size": 32000,
    "torch_dtype": "bfloat16",
}
CLUSTER = "device=cuda cluster.gpus=1 cluster.gpu_memory=80GiB cluster.cpus=16 cluster.memory=256GiB"


@pytest.fixture
def plan(cli):
    for name, text in {"suites/own.yaml": SUITE, "weights/config.json": json.dumps(LLAMA)}.items():
        Path(name).parent.mkdir()
        Path(name).write_text(text)
    return lambda *words: cli("plan", "suite=own", "engine.load_format=dummy", *CLUSTER.split(), *words)[1]


def test_the_cells_keep_whole_gpus_and_the_advice_is_what_the_key_gives(plan):
    whole, shared = (json.loads(plan("--json", *words)) for words in ([], ["resources.gpu_memory=auto"]))

    assert {cell["resources"]["gpu_memory"] for cell in whole["cells"]} == {None}
    assert (whole["makespan"], shared["makespan"], shared["sharing"]) == (400, 100, None)
    advice = {"set": {"resources.gpu_memory": "auto"}, "cells": 4, "makespan": 100, "saved": 300}
    assert whole["sharing"] == advice
    assert plan().splitlines()[-1].endswith("from 6m40s to as little as 1m40s: set resources.gpu_memory=auto")


@pytest.mark.parametrize("override", ["cluster.max_per_gpu=1", "estimate=5s", "resources.gpu_memory=70GiB"])
def test_there_is_no_advice_where_sharing_saves_little_or_a_budget_is_set(plan, override):
    assert "Sharing GPUs" not in plan(override)

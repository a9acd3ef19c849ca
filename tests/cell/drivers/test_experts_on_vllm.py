"""Data and expert parallelism on real vLLM, with a tiny mixture of experts."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
from project import Project

pytestmark = [
    pytest.mark.engine,
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed"),
]

MAKE_MODEL = """
import torch, transformers
torch.manual_seed(0)
config = transformers.MixtralConfig(
    vocab_size=1024, hidden_size=128, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2,
    num_key_value_heads=2, num_local_experts=4, max_position_embeddings=512, initializer_range=0.2,
)
transformers.MixtralForCausalLM(config).save_pretrained("moe")
transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained("moe")
"""
# vLLM's CPU build lacks these two collectives, which are all that data parallelism needs of a GPU.
COLLECTIVES = """
import os


def add():
    if not os.environ.get("ADD_COLLECTIVES"):
        return
    import torch
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    def all_gatherv(self, tensors, dim=0, sizes=None):
        gathered = [None] * self.world_size
        torch.distributed.all_gather_object(gathered, tensors, group=self.cpu_group)
        return [torch.cat(each) for each in zip(*gathered)]

    def reduce_scatterv(self, tensor, dim=0, sizes=None):
        total = tensor.clone()
        torch.distributed.all_reduce(total, group=self.cpu_group)
        return total.split(sizes)[self.rank_in_group]

    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
"""
SUITE = """
defaults: [_cpu, /known_issues/vllm, _self_]
set:
  model: ./moe
  # In the second phase, one rank has no row of its own.
  workload.phases: [{data: {generator: tokens}, rows: 3}, {data: {generator: tokens, seed: 1}, rows: 1}]
  workload.checks.non_empty: false
  workload.sampling: {max_tokens: 8, ignore_eos: true}
  compare: {layout: single}
matrix:
  layout:
    single: {}
    dp: {parallel.dp: 2, env.ADD_COLLECTIVES: "1"}
    dp_ep: {parallel.dp: 2, engine.enable_expert_parallel: true}
    tp_ep: {parallel.tp: 2, engine.enable_expert_parallel: true}
"""


def test_offline_data_parallelism_gives_the_answers_of_one_engine_and_rules_cover_the_rest(tmp_path):
    project = Project(tmp_path)
    subprocess.run([sys.executable, "-c", MAKE_MODEL], cwd=tmp_path, check=True)
    project.write("suites/moe.yaml", SUITE)
    project.write("collectives.py", COLLECTIVES)
    project.write("collectives-1.dist-info/METADATA", "Name: collectives\nVersion: 1\n")
    project.write("collectives-1.dist-info/entry_points.txt", "[vllm.general_plugins]\nc = collectives:add\n")
    outcome = project.run("suite=moe", "device=cpu", timeout=1500)

    verdicts = [outcome.verdicts[f"layout={name}"] for name in ("single", "dp", "dp_ep", "tp_ep")]
    assert verdicts == ["passed", "passed", "xfailed", "xfailed"], outcome.output
    assert outcome.cells["layout=dp"]["attempts"][0]["leaks"] == []

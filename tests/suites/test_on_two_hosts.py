"""Real vLLM across two hosts that have their own addresses, and no route out."""

from importlib.util import find_spec

import networked_cluster
import pytest
from project import Project

from matrixrun.cell import hub

pytestmark = [
    pytest.mark.engine,
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed"),
]

SUITE = """
defaults: [_cpu, /known_issues/vllm, _self_]
set:
  driver: vllm_serve
  model: distilgpt2
  retry.attempts: 1
  workload:
    data: {generator: tokens, length: 300}
    rows: 4
    sampling: {max_tokens: 8, ignore_eos: true, stream: true}
    checks.non_empty: false
  compare: {layout: single}
matrix:
  layout:
    single: {}
    tp: {parallel.tp: 2, parallel.nodes: 2}
    dp: {parallel.dp: 2, parallel.nodes: 2}
    files:
      roles: {prefill: {}, decode: {}}
      engine.kv_transfer_config:
        kv_connector: ExampleConnector
        kv_connector_extra_config: {shared_storage_path: "${vars.shared}"}
    nixl:
      roles: {prefill: {}, decode: {}}
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    if not networked_cluster.is_possible():
        pytest.skip("this machine permits no network namespaces")
    hub.fetch(hub.Download("distilbert/distilgpt2", None, ("*.safetensors",), None))
    project = Project(tmp_path_factory.mktemp("hosts"))
    project.write("suites/hosts.yaml", SUITE)
    arguments = ["suite=hosts", "device=cpu", "leaks=fail", f"vars.shared={tmp_path_factory.mktemp('kv')}"]
    arguments += [] if find_spec("nixl") else ["--only=layout!=nixl"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HUB_CACHE", pytest.importorskip("huggingface_hub.constants").HF_HUB_CACHE)
        with networked_cluster.NetworkedCluster() as cluster:
            # A host of one core has room for one rank, so the two roles cannot be on the same host.
            for _ in range(2):
                cluster.ask("add", 1, 0, True)
            arguments.append(f"cluster.address={cluster.address}")
            env = {**cluster.env, "HF_HUB_OFFLINE": "1"}
            return project.run(*arguments, env=env, prefix=cluster.prefix, timeout=3000)


def attempt_on_both_hosts(outcome, layout):
    assert outcome.verdicts[f"layout={layout}"] == "passed", outcome.output
    (attempt,) = outcome.cells[f"layout={layout}"]["attempts"]
    assert len({part["node"] for part in attempt["parts"]}) == 2
    return attempt


@pytest.mark.parametrize("layout", ["tp", "dp"])
def test_an_engine_on_two_nodes_gives_the_answers_of_one(outcome, layout):
    attempt = attempt_on_both_hosts(outcome, layout)
    follower_log = (outcome.folder / attempt["parts"][1]["log"]).read_text(errors="replace")
    assert "--master-addr=10.78.0." in follower_log


# ExampleConnector moves two whole blocks of each prompt.
@pytest.mark.parametrize(("layout", "least"), [("files", 4 * 256), ("nixl", 4 * 299)])
def test_prefill_and_decode_give_the_answers_of_one_engine(outcome, layout, least):
    if layout == "nixl":
        pytest.importorskip("nixl")
    assert attempt_on_both_hosts(outcome, layout)["metrics"]["kv_transfer_tokens"] >= least

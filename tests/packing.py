"""Machines and demands for the planner's tests, and a check on bookings that shares no code with it."""

from hypothesis import strategies as st

from matrixrun.core.machine import Gpu, Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.plan.demand import Demand

GIB = 2**30


def make_node(name, cards, cpus=64, memory=512 * GIB):
    """`cards` are sizes in GiB, or None for a logical slot."""
    gpus = tuple(Gpu(id=str(n), memory=card and card * GIB) for n, card in enumerate(cards))
    return Node(name=name, cpus=cpus, memory=memory, gpus=gpus)


def make_config(**changes):
    """A cell's config; each keyword replaces a value, or updates a mapping."""
    unset = dict.fromkeys(["id", "heads", "kv_heads", "layers", "head_dim", "weights", "dtype"])
    config = {
        "device": "cuda",
        "driver": "vllm",
        "model": {**unset, "needs_gpu": False},
        "parallel": {"tp": 1, "pp": 1, "replicas": 1},
        "engine": {},
        "env": {},
        "workload": {"rows": None, "checks": {}},
        "resources": dict.fromkeys(["gpus", "gpu_memory", "cpus", "memory"]),
        "estimate": None,
    }
    return config | {key: config[key] | new if isinstance(new, dict) else new for key, new in changes.items()}


def nodes(name):
    alike = st.builds(lambda card, count: [card] * count, st.sampled_from([80, 24, None]), st.integers(0, 8))
    cards = alike | st.lists(st.sampled_from([80, 24, None]), max_size=4)
    return st.builds(make_node, st.just(name), cards, st.sampled_from([16, 2.5]), st.sampled_from([64, 10]))


def demands():
    return st.builds(
        Demand,
        gpus=st.sampled_from([1, 1, 2, 0, 3, 4]),
        gpu_memory=st.sampled_from([None, None, *(gib * GIB for gib in (1, 8, 20, 23, 36, 40, 75))]),
        cpus=st.sampled_from([1, 0.1, 0, 2, 9]),
        memory=st.sampled_from([0, 1, 6, 40]),
        min_card=st.sampled_from([0, 0, 30 * GIB]),
    )


def clusters():
    return st.builds(
        ClusterSettings, headroom=st.sampled_from([0.1, 0, 0.5]), max_per_gpu=st.sampled_from([16, 2, 1])
    )


def assert_not_overbooked(node, running, cluster, newest):
    """`running` holds the demand and the GPUs of each job on the node, `newest` among them."""
    demand, gpus = newest
    assert sum(each.cpus for each, _ in running) <= node.cpus + 1e-9
    assert sum(each.memory for each, _ in running) <= node.memory
    assert len(set(gpus)) == len(gpus) == demand.gpus
    cards = {gpu.id: gpu.memory for gpu in node.gpus}
    for gpu in gpus:
        budgets = [each.gpu_memory for each, held in running if gpu in held]
        if len(budgets) == 1:
            assert cards[gpu] is None or (demand.gpu_memory or demand.min_card) <= cards[gpu]
        else:
            assert cards[gpu] is not None
            assert None not in budgets
            assert len(budgets) <= cluster.max_per_gpu
            assert sum(budgets) <= cards[gpu] * (1 - cluster.headroom) + 1

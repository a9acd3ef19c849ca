"""Nodes and demands for the scheduler's tests, and an independent check of its bookings."""

from hypothesis import strategies as st

from matrixrun.core.machine import Gpu, Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.demand import Demand

GIB = 2**30


def make_node(name, cards, cpus=64, memory=512 * GIB):
    """Make a node. `cards` are sizes in GiB, or None for a logical GPU."""
    gpus = tuple(Gpu(id=str(n), memory=card and card * GIB) for n, card in enumerate(cards))
    return Node(name=name, cpus=cpus, memory=memory, gpus=gpus)


def make_config(**changes):
    """Make a cell's config. Each keyword replaces a value, or updates a mapping."""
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
    identical_cards = st.builds(
        lambda card, count: [card] * count, st.sampled_from([80, 24, None]), st.integers(0, 8)
    )
    cards = identical_cards | st.lists(st.sampled_from([80, 24, None]), max_size=4)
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
    """Check a node after `newest` started. `running` has the (demand, GPUs) of all its jobs, that one too."""
    demand, gpus = newest
    assert sum(other.cpus for other, _ in running) <= node.cpus + 1e-9
    assert sum(other.memory for other, _ in running) <= node.memory
    assert len(set(gpus)) == len(gpus) == demand.gpus
    cards = {gpu.id: gpu.memory for gpu in node.gpus}
    for gpu in gpus:
        budgets = [other.gpu_memory for other, held in running if gpu in held]
        if len(budgets) == 1:
            assert cards[gpu] is None or (demand.gpu_memory or demand.min_card) <= cards[gpu]
        else:
            assert cards[gpu] is not None
            assert None not in budgets
            assert len(budgets) <= cluster.max_per_gpu
            assert sum(budgets) <= cards[gpu] * (1 - cluster.headroom) + 1

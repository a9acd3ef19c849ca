"""Cells that ask for a type of GPU: where they are planned, and what their leases ask of Ray."""

from dataclasses import replace

import pytest

from matrixrun.cluster.leases import Bundle
from matrixrun.cluster.placement_groups import bundle_options
from matrixrun.core.gpu_types import matches
from matrixrun.core.machine import Gpu, Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.demand import Demand, why_no_room
from matrixrun.scheduler.job import Job
from matrixrun.scheduler.schedule import schedule

TYPES = {"l4-a": "L4", "l4-b": "L4", "h100-a": "H100", "h100-b": "H100"}
NODES = {
    name: Node(name=name, cpus=8, memory=1, gpus=(Gpu(id="0"), Gpu(id="1")), gpu_types=(gpu_type,))
    for name, gpu_type in TYPES.items()
}


@pytest.mark.parametrize(
    ("gpu_type", "name", "expected"),
    [
        ("a100", "NVIDIA A100-SXM4-80GB", True),
        ("MI300X", "AMD-Instinct-MI300X-OAM", True),
        ("RTX-4090", "NVIDIA GeForce RTX 4090", True),
        ("L4", "NVIDIA L40S", False),
        ("A100-80G", "A100", False),
        ("-", "A100", False),
    ],
)
def test_a_type_matches_whole_words(gpu_type, name, expected):
    assert matches(gpu_type, (name,)) is expected


def test_a_cell_waits_for_its_type_beside_idle_gpus_of_another():
    jobs = [Job(f"job-{n}", Demand(2, None, 1, 0, gpu_type="h100"), 10) for n in range(4)]
    jobs.append(Job("any", Demand(2, None, 1, 0), 10))
    plan = schedule(jobs, list(NODES.values()), ClusterSettings())
    assert {TYPES[slot.node] for key, slot in plan.slots.items() if key != "any"} == {"H100"}
    assert plan.makespan == plan.lower_bound == 20


def test_each_part_of_a_cell_gets_the_type_of_its_role():
    prefill = Demand(1, None, 1, 0, gpu_type="H100", role="prefill", nodes=2)
    decode = Demand(1, None, 1, 0, gpu_type="L4", role="decode")
    demand = Demand.of_roles([prefill, decode])
    (slot,) = schedule([Job("cell", demand, 10)], list(NODES.values()), ClusterSettings()).slots.values()
    assert [TYPES[part.node] for part in slot.parts] == ["H100", "H100", "L4"]
    assert "fits only 2" in why_no_room(replace(prefill, nodes=3), list(NODES.values()))


@pytest.mark.parametrize(
    ("bundle", "ray_type", "avoided"),
    [
        (Bundle(2), None, None),
        (Bundle(2, "h100", frozenset({"l4-a", "l4-b"})), "H100", "l4-a,l4-b"),
        (Bundle(2, None, frozenset({"l4-a", "l4-b"})), "H100", "l4-a,l4-b"),
        (Bundle(2, None, frozenset({"l4-a"})), None, "l4-a"),
        (Bundle(4, "B200"), "B200", None),
    ],
)
def test_a_lease_names_rays_type_and_avoids_the_nodes_that_do_not_fit(bundle, ray_type, avoided):
    entries = {
        name: {
            "NodeID": name,
            "Labels": {"ray.io/node-id": name},
            "Resources": {"GPU": 2, f"accelerator_type:{kind}": 1},
        }
        for name, kind in TYPES.items()
    }
    resources, selector = bundle_options(bundle, "GPU", entries, NODES)
    assert resources == {"GPU": bundle.width, **({f"accelerator_type:{ray_type}": 0.001} if ray_type else {})}
    assert selector == ({"ray.io/node-id": f"!in({avoided})"} if avoided else {})

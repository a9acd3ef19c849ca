"""Lists the TPU chips that the environment declares.

Nothing is probed: opening a chip takes it from its user, and libtpu asks the cloud's metadata server.
"""

from collections.abc import Mapping

from matrixrun.core.accelerators import ACCELERATORS, parse_ids
from matrixrun.core.machine import Gpu
from matrixrun.node.devices.interface import GpuDevice, GpuScan, select_visible


def scan(environ: Mapping[str, str]) -> GpuScan:
    ids = parse_ids(environ.get(ACCELERATORS["tpu"].variable))
    name = f"TPU {environ.get('TPU_ACCELERATOR_TYPE', '')}".strip()
    return select_visible([GpuDevice(Gpu(id=id, name=name), f"tpu-{id}") for id in ids or ()], ids)

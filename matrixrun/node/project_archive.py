"""Unpacks the user's files on a node that shares no file system with the runner."""

import dataclasses
import io
import os
import time
import zipfile
from pathlib import Path

from matrixrun.node.messages import NodeSetup

WORKING_FOLDER = "project"
# Ray sets these for its workers, and they would limit a cell to one thread.
_RAY_WORKER_VARIABLES = {"OMP_NUM_THREADS": "1"}


def unpack_project(setup: NodeSetup, project: bytes, work: str) -> NodeSetup:
    """Extract the zip archive into `work`, and return the setup with this node's paths and variables."""
    with zipfile.ZipFile(io.BytesIO(project)) as archive:
        for member in archive.infolist():
            Path(archive.extract(member, work)).chmod(member.external_attr >> 16 & 0o777 | 0o600)
    Path(work, WORKING_FOLDER).mkdir(exist_ok=True)
    return dataclasses.replace(
        setup,
        work=work,
        started=time.time(),
        cwd=f"{work}/{WORKING_FOLDER}",
        environ={
            name: value for name, value in os.environ.items() if _RAY_WORKER_VARIABLES.get(name) != value
        },
        path_map={path: os.path.normpath(f"{work}/{relative}") for path, relative in setup.path_map.items()},
    )

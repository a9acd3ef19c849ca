"""Makes a package look installed for the length of an attempt."""

import os
import sys
import tempfile
from pathlib import Path


def add_package(name: str, version: str, entry_points: str = "") -> Path:
    """Write a package's metadata into a new temp folder, and return that folder.

    The folder is put on the import path of this process and of the interpreters that it starts.
    """
    folder = Path(tempfile.mkdtemp())
    metadata = folder / f"{name}-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (metadata / "entry_points.txt").write_text(entry_points)
    sys.path.append(str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(folder))))
    return folder

"""Cell functions written against 0.1.0. They must keep working as they are, so do not edit them."""

import json
import os
from pathlib import Path


def record_variables(config):
    assert config.parallel.tp == config["parallel"]["tp"] == 1
    names = ("MATRIXRUN_ATTEMPT", "MATRIXRUN_PORT", "MASTER_PORT", "CUDA_VISIBLE_DEVICES")
    recorded = {name: os.environ[name] for name in names}
    recorded["config"] = json.loads(Path(os.environ["MATRIXRUN_CELL"]).read_text())
    Path(os.environ["MATRIXRUN_OUT"], "variables.json").write_text(json.dumps(recorded))


def require_secret(config):
    assert os.environ["SERVICE_TOKEN"] == config.env.SERVICE_TOKEN == "-".join(["not", "a", "real", "token"])


def fail_unless_fixed(config):
    if config.vars.n > 1 and "FIXED" not in os.environ:
        raise ValueError("too large")

"""The examples that start a Ray cluster for one run, in SLURM and in Kubernetes."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from doc_pages import ROOT

from matrixrun.core.when import parse_amount

CONFIG_MAP, JOB = yaml.safe_load_all((ROOT / "examples/ci/kuberay.yaml").read_text())
CLUSTER = JOB["spec"]["rayClusterSpec"]


def test_the_ray_command_is_rays_own_with_the_metadata_requests_patched_out():
    code = """
import runpy, sys
sys.argv = ["ray", "start", "--help"]
try:
    runpy.run_module("matrixrun.cluster.ray_command", run_name="__main__")
finally:
    import ray.scripts.scripts
    print(*(flag for option in ray.scripts.scripts.start.params for flag in option.opts))
    print(ray._private.node.Node.start_api_server.__module__)
"""
    *_, known_flags, module = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert module == "matrixrun.cell.ray_patches"
    script = (ROOT / "examples/ci/slurm.sbatch").read_text()
    start_ray = script[script.index("start_ray()") : script.index("export -f")]
    assert {"--head"} < set(re.findall(r"--[a-z-]+", start_ray)) <= set(known_flags.split())


def test_the_kuberay_job_plans_for_the_workers_that_it_can_get(workplace):
    suite = "{set: {command: [env], resources.gpus: 4}, matrix: {resources.gpu_type: [H100, L4]}}"
    workplace.write("suites/example.yaml", suite)
    _, *overrides = shlex.split(JOB["spec"]["entrypoint"])
    plan = json.loads(workplace.run("plan", *overrides, "--json").output)

    groups = CLUSTER["workerGroupSpecs"]
    # KubeRay puts a parameter into a shell command as it is.
    declared = [json.loads(*shlex.split(group["rayStartParams"]["resources"])) for group in groups]
    asked = [{f"accelerator_type:{cell['resources']['gpu_type']}": 1} for cell in plan["cells"]]
    assert asked == declared and not any(cell["skip"] for cell in plan["cells"])
    settings = dict(override.split("=") for override in overrides)
    for group in groups:
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        assert (limits["nvidia.com/gpu"], limits["cpu"]) == (
            settings["cluster.gpus"],
            settings["cluster.cpus"],
        )
    assert parse_amount(settings["budget"]) < JOB["spec"]["activeDeadlineSeconds"]


def test_the_kuberay_head_has_the_file_that_keeps_ray_from_metadata_addresses():
    pod = CLUSTER["headGroupSpec"]["template"]["spec"]
    (volume,) = (each for each in pod["volumes"] if each.get("configMap") == CONFIG_MAP["metadata"])
    (mount,) = (each for each in pod["containers"][0]["volumeMounts"] if each["name"] == volume["name"])
    assert Path(mount["mountPath"]).name == mount["subPath"] == "ray_bootstrap_config.yaml"
    assert yaml.safe_load(CONFIG_MAP["data"][mount["subPath"]]) == {}


@pytest.mark.skipif("RAYJOB_CRD" not in os.environ, reason="set RAYJOB_CRD to KubeRay's ray.io_rayjobs.yaml")
def test_the_kuberay_job_meets_its_schema():
    crd = yaml.safe_load(Path(os.environ["RAYJOB_CRD"]).read_text())
    (version,) = (each for each in crd["spec"]["versions"] if JOB["apiVersion"] == f"ray.io/{each['name']}")
    jsonschema.validate(JOB, refusing_unknown_fields(version["schema"]["openAPIV3Schema"]))


def refusing_unknown_fields(schema):
    """Kubernetes drops a field that a schema lacks, where JSON Schema would allow it."""
    if "items" in schema:
        return {**schema, "items": refusing_unknown_fields(schema["items"])}
    if "properties" not in schema:
        return schema
    properties = {name: refusing_unknown_fields(inner) for name, inner in schema["properties"].items()}
    return {**schema, "properties": properties, "additionalProperties": False}

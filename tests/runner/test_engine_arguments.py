"""An `engine.*` argument that vLLM would not take is found before the cell is placed."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
from project import Project

from matrixrun.cell.drivers.vllm.installed_arguments import find_vllm
from matrixrun.core.errors import ConfigError
from matrixrun.runner.planning import plan_request
from matrixrun.runner.request import RunRequest

# The parts of vLLM's source that are read. Importing this package fails, which shows that nothing does.
SOURCE = {
    "__init__.py": "raise RuntimeError('vLLM was imported')",
    "engine/arg_utils.py": """
        class EngineArgs:
            max_model_len: int = None
            compilation_config: CompilationConfig = None

            def add_cli_args(parser):
                parser.add_argument("--max-model-len")
                parser.add_argument("--compilation-config", "-cc")

        class AsyncEngineArgs(EngineArgs):
            enable_log_requests: bool = False
    """,
    "entrypoints/llm.py": "class LLM:\n    def __init__(self, model, *, chat_template=None, **kwargs): ...",
    "entrypoints/openai/cli_args.py": "class FrontendArgs:\n    tool_call_parser: str = None",
    "config/compilation.py": "\n\n@config\nclass CompilationConfig:\n    cudagraph_mode: str = None",
}
RULE = "known_issues: {r: {issue: 'https://example.com/1', reason: r, %s}}"


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("m/config.json", "{}")
    install(project, ".")
    return project


def install(project, folder):
    for name, text in SOURCE.items():
        project.write(f"{folder}/vllm/{name}", text)


def plan(project, argument, *overrides, more=""):
    project.write("suites/s.yaml", f"set:\n  model: m\n  engine.{argument}\n{more}")
    return plan_request(RunRequest(overrides=["suite=s", "device=cpu", *overrides], cwd=project.path))


@pytest.mark.parametrize(
    ("driver", "argument", "hint"),
    [
        *(
            (driver, "max-modle-len: 1", "did you mean 'engine.max_model_len'?")
            for driver in ("vllm", "vllm_serve", "ray_data", "transformers")
        ),
        ("vllm", "swap_space: 1", "`vllm serve --help=all` lists"),
        ("vllm", "tool-call-parser: x", "the driver vllm_serve takes it, but vllm does not"),
        ("vllm", "cc.cudagrph_mode: NONE", "did you mean 'engine.compilation_config.cudagraph_mode'?"),
        ("vllm", "max_model_len: 1.5K", "write a number"),
        ("vllm_serve", "max-model-len: 32kb", "write a number"),
        ("vllm", "compilation_config: '{mode: 0}'", "names in double quotes"),
    ],
)
def test_a_mistake_is_refused_at_its_line(project, driver, argument, hint):
    with pytest.raises(ConfigError) as raised:
        plan(project, argument, f"driver={driver}")
    assert raised.value.where == "suites/s.yaml:3"
    assert hint.replace("engine.", "") in raised.value.hint.replace("engine.", "")


@pytest.mark.parametrize(
    ("driver", "argument", "more"),
    [
        ("vllm", "chat_template: x", ""),
        ("vllm", "runner: pooling", ""),
        ("vllm", "compilation_config.level: 0", ""),
        ("vllm_serve", "tool-call-parser: x", ""),
        ("vllm_serve", "max-model: 1", ""),
        ("vllm_serve", "swap_space: null", ""),
        ("ray_data", "enable_log_requests: true", ""),
        ("transformers", "attn_implementation: eager", ""),
        ("vllm", "swap_space: 1", RULE % "error: unexpected keyword argument"),
        ("vllm", "swap_space: 1", RULE % "action: skip"),
        ("vllm", "swap_space: 1", "  environment.packages.vllm: 0.9.2"),
    ],
)
def test_what_may_work_is_not_refused(project, driver, argument, more):
    assert len(plan(project, argument, f"driver={driver}", more=more).cells) == 1


def test_a_rule_for_another_error_does_not_hide_a_typo(project):
    with pytest.raises(ConfigError, match=r"no argument engine\.swap_space"):
        plan(project, "swap_space: 1", more=RULE % "error: out of memory")


def test_a_platform_plugin_may_add_arguments_but_a_typo_is_still_refused(project):
    project.write("npu-1.dist-info/METADATA", "Name: npu")
    project.write("npu-1.dist-info/entry_points.txt", "[vllm.platform_plugins]\nnpu = npu:register")
    assert len(plan(project, "npu_mode: 1").cells) == 1
    with pytest.raises(ConfigError, match="did you mean"):
        plan(project, "max_modle_len: 1")


def test_an_editable_install_is_found(project):
    install(project, "check out")
    origin = {"url": (project.path / "check out").as_uri(), "dir_info": {"editable": True}}
    project.write("site/vllm-0.30.dist-info/direct_url.json", json.dumps(origin))
    assert "max_model_len" in find_vllm((str(project.path / "site"),)).keywords


def test_a_budget_is_the_same_in_every_spelling(project):
    def budget(argument):
        node = ["device=cuda", "cluster=h100_x8", "model=llama_1b", "resources.gpu_memory=auto"]
        (job,) = plan(project, argument, *node).schedule.jobs.values()
        return job.demand.gpu_memory

    assert budget("max-model-len: 32k") == budget("max_model_len: 32000") < budget("max_model_len: 64K")


@pytest.mark.ray
def test_a_node_checks_an_engine_that_the_runner_cannot_see(project):
    (project.path / "vllm").rename(project.path / "hidden")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.path / "other"], check=True)
    install(project, next(project.path.glob("other/lib/*/site-packages")))
    project.write(
        "suites/s.yaml",
        """
        set: {model: m, start: cold, environment.python: other/bin/python, retry.attempts: 2}
        cases: {wrong: {set: {engine.max_modle_len: 1}}, right: {set: {engine.max-model-len: 1k}}}
        """,
    )
    outcome = project.run("suite=s", "device=cpu")
    (wrong,) = outcome.cells["wrong"]["attempts"]
    assert wrong["cause"]["message"].endswith("engine.max_modle_len; did you mean 'engine.max_model_len'?")
    assert outcome.verdicts["wrong"] == "error" and wrong["log"] is None
    assert "vLLM was imported" in outcome.log("right")


REAL_VLLM = """
import dataclasses, inspect, json, sys, vllm
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
from matrixrun.cell.drivers.vllm.installed_arguments import find_vllm
from matrixrun.core.engine_spelling import standard_entry, standard_name

installed, parser = find_vllm(tuple(sys.path)), make_arg_parser(FlexibleArgumentParser())
flags = {standard_name(flag) for flag in parser._option_string_actions if flag[:2] == "--"} - {"help"}
assert flags <= installed.flags, flags - installed.flags
keywords = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
keywords |= {*inspect.signature(vllm.LLM).parameters}
assert keywords - {"kwargs"} == installed.keywords, keywords ^ installed.keywords
for flag, text in json.loads(sys.argv[1]):
    name, value = standard_entry(flag, True if text is None else text)
    parsed = parser.parse_args([flag] if text is None else [flag, text])
    assert getattr(parsed, name) == value, (flag, getattr(parsed, name), value)
"""


@pytest.mark.engine
@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_names_and_values_agree_with_vllms_own_parser():
    flags = [
        *(("--max-model-len", text) for text in ("32k", "32K", "25.6k", "1.1k", "1m", "auto", "-1", "4096")),
        ("--kv-cache-memory", "3G"),
        ("--max_num_batched_tokens", "8K"),
        ("--gpu-memory-utilization", "0.5"),
        ("--no-enable-prefix-caching", None),
        ("-ep", None),
        ("-q", "None"),
        ("-sc", '{"method": "ngram"}'),
        ("--limit-mm-per-prompt", '{"image": 2}'),
        ("--allowed-media-domains", "example.com"),
    ]
    subprocess.run([sys.executable, "-c", REAL_VLLM, json.dumps(flags)], check=True)

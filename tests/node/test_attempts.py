"""An attempt's environment, its ending and its retries."""

import itertools
import json
from pathlib import Path

import pytest
from junitparser import JUnitXml

pytestmark = pytest.mark.ray

SUITE = """
    set: {resources.cpus: 0.25, retry.backoff: 0.1, env.HF_TOKEN: hf_not_a_real_one}
    cases:
      python:
        set: {function: "misbehaving:run"}
        matrix:
          vars.do: [passes, fails, handles_an_error, exits_early, exits_with_3, segfaults, killed_once,
                    imports_what_is_missing, prints_any_bytes, port_taken_once, port_always_taken,
                    out_of_memory]
      any: {set: {function: "misbehaving:run", vars.do: fails_once, retry.kinds: [any]}}
      narrow: {set: {function: "misbehaving:run", vars.do: port_taken_once, retry.kinds: [oom]}}
      absent: {set: {command: [no-such-program]}}
      silent: {set: {command: ["false"]}}
      literal: {set: {command: [echo, "$HOME; *", "two words"]}}
      secret: {set: {command: [sh, -c, 'echo "token $HF_TOKEN."']}}
      world:
        set: {function: "misbehaving:run", vars.do: records_its_world, env.COLOUR: "${vars.colour}"}
        matrix: {start: [warm, cold], vars.colour: [red, blue], resources.gpus: [0, 2]}
      waits:
        set: {function: "misbehaving:run", vars.do: port_taken_once, retry.backoff: 3, resources.gpus: 3,
              estimate: 100}
    """


@pytest.fixture(scope="module")
def run(shared_workplace):
    shared_workplace.write("suites/s.yaml", SUITE)
    return shared_workplace.run("suite=s", "cluster.gpus=8", env={"CUDA_VISIBLE_DEVICES": "GPU-a1,7,MIG-c3"})


@pytest.mark.parametrize(
    ("id", "verdict", "type", "attempts"),
    [
        ("python,vars.do=passes", "passed", None, 1),
        ("python,vars.do=handles_an_error", "passed", None, 1),
        ("python,vars.do=fails", "failed", "AssertionError", 1),
        ("python,vars.do=exits_early", "failed", "NoResult", 1),
        ("python,vars.do=exits_with_3", "failed", "ExitStatus", 1),
        ("python,vars.do=segfaults", "failed", "SIGSEGV", 1),
        ("python,vars.do=imports_what_is_missing", "failed", "ModuleNotFoundError", 1),
        ("python,vars.do=prints_any_bytes", "failed", "RuntimeError", 1),
        ("python,vars.do=out_of_memory", "failed", "RuntimeError", 1),
        ("python,vars.do=port_taken_once", "flaky", "OSError", 2),
        ("python,vars.do=port_always_taken", "failed", "OSError", 3),
        ("python,vars.do=killed_once", "flaky", "SIGKILL", 2),
        ("any", "flaky", "AssertionError", 2),
        ("narrow", "failed", "OSError", 1),
        ("absent", "failed", "FileNotFoundError", 1),
        ("silent", "failed", "ExitStatus", 1),
    ],
)
def test_verdict_cause_and_retries(run, id, verdict, type, attempts):
    cell = run.cells[id]
    first = cell["attempts"][0]
    assert (cell["verdict"], first["cause"] and first["cause"]["type"], len(cell["attempts"])) == (
        verdict,
        type,
        attempts,
    )
    assert bool(first["retry"] and first["retry"]["reason"]) == bool(type)


def test_junit_has_each_cell_once_and_every_attempt(run):
    cases = [case for suite in JUnitXml.fromfile(str(run.folder / "junit.xml")) for case in suite]
    text = (run.folder / "junit.xml").read_text()
    assert sorted(case.name for case in cases) == sorted(cell["id"] for cell in run.cells.values())
    assert (text.count("<flakyFailure"), text.count("<rerunFailure"), run.code) == (4, 2, 1)


def test_a_command_gets_its_arguments_without_a_shell(run):
    assert run.log("literal") == "$HOME; * two words\n"


def test_a_secret_does_not_reach_the_log(run):
    assert run.log("secret") == "token ***env.HF_TOKEN***.\n"


def recorded_environments(run):
    for cell in run.cells.values():
        if cell["axes"]["case"] == "world":
            out = run.folder / cell["attempts"][0]["out"]
            yield cell, *(json.loads((out / name).read_text()) for name in ("environ", "world"))


def test_a_cell_sees_its_own_variables_and_only_inherited_gpus(run, shared_workplace):
    for cell, environ, world in recorded_environments(run):
        gpus = cell["attempts"][0]["gpus"]
        assert len(set(gpus)) == cell["axes"]["resources.gpus"] and set(gpus) <= {"GPU-a1", "7", "MIG-c3"}
        assert environ["CUDA_VISIBLE_DEVICES"] == ",".join(gpus)
        assert (environ["COLOUR"], environ["MATRIXRUN_ATTEMPT"]) == (cell["axes"]["vars.colour"], "1")
        assert (environ["VLLM_NO_USAGE_STATS"], world["cwd"]) == ("1", str(shared_workplace.path))
        assert (environ["VLLM_HOST_IP"], environ["NCCL_SOCKET_IFNAME"]) == ("127.0.0.1", "lo")
        assert "VLLM_PORT" not in environ
        assert environ.get("OMP_NUM_THREADS") == shared_workplace.env.get("OMP_NUM_THREADS")


def test_cells_share_no_process_port_temp_folder_or_compile_cache(run):
    found = [{**environ, **world} for _, environ, world in recorded_environments(run)]
    for name in (
        "pid",
        "temp",
        "MATRIXRUN_PORT",
        "MASTER_PORT",
        "VLLM_CACHE_ROOT",
        "TRITON_CACHE_DIR",
        "TORCHINDUCTOR_CACHE_DIR",
    ):
        assert len({observed[name] for observed in found}) == 8, name
    assert not any(Path(observed["temp"]).exists() for observed in found)


def test_no_gpu_is_used_by_two_attempts_at_once(run):
    attempts = [attempt for cell in run.cells.values() for attempt in cell["attempts"] if attempt["gpus"]]
    for a, b in itertools.combinations(attempts, 2):
        assert not (set(a["gpus"]) & set(b["gpus"]) and a["start"] < b["end"] and b["start"] < a["end"])


def test_a_waiting_retry_holds_no_gpu(run):
    first, second = run.cells["waits"]["attempts"]
    others = [
        cell["attempts"][0] for cell, _, _ in recorded_environments(run) if cell["axes"]["resources.gpus"]
    ]
    assert second["start"] - first["end"] >= 3
    assert any(first["end"] <= other["start"] < second["start"] for other in others)


def test_a_shared_compile_cache_is_saved_only_after_a_pass(workplace):
    script = (
        'mkdir -p "$TRITON_CACHE_DIR"; ls "$TRITON_CACHE_DIR"; touch "$TRITON_CACHE_DIR/$0"; test $0 != b'
    )
    workplace.write(
        "suites/s.yaml",
        f"""
        set: {{command: [sh, -c, {json.dumps(script)}, "${{vars.n}}"],
              compile_cache: shared, cluster.cpus: 1}}
        matrix: {{vars.n: [a, b, c]}}
        """,
    )
    run = workplace.run("suite=s")
    assert [run.log(f"vars.n={n}") for n in "abc"] == ["", "a\n", ""]


def test_a_warm_start_survives_an_import_that_unsets_the_wakeup_descriptor_in_forks(workplace):
    """The hook resets the signal wakeup descriptor in each fork, as asyncio does from Python 3.12 on."""
    hook = "import os, signal; os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))"
    workplace.write("hook.py", hook)
    run = workplace.run("function=misbehaving:run", "vars.do=passes", "environment.preload=[hook]")
    assert run.verdicts == {"default": "passed"}, run.output

"""The compile cache, through real runs whose cells write files as a compiler would."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

import matrixrun

pytestmark = pytest.mark.ray

FAKE_GPUS = Path(__file__).parents[1] / "helpers/fake_gpus"
# Like Triton, it stores an absolute path. Like vLLM with a patched function, it never checks its source.
COMPILER = """
import os, pathlib, pickle, signal, time

def run(config):
    import plugin
    folder = pathlib.Path(os.environ["TRITON_CACHE_DIR"])
    folder.mkdir(exist_ok=True)
    print("found", *sorted(path.stem for path in folder.glob("*.kernel")))
    index = folder / "index"
    if not index.exists():
        (folder / "code").write_text(plugin.ANSWER)
        index.write_bytes(pickle.dumps(str(folder / "code")))
    code = pathlib.Path(pickle.loads(index.read_bytes()))
    assert code.parent == folder
    print("answer", code.read_text())
    name = config.vars.name
    assert not (folder / "poison.kernel").exists() or name == "poison", "the kernel is corrupt"
    (folder / f"{name}.kernel").write_text(config.vars.get("content", "x") * config.vars.get("size", 1))
    if name == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if name == "edits":
        pathlib.Path("plugin.py").write_text("ANSWER = 'edited'")
    if meeting := config.vars.get("meeting"):
        pathlib.Path(meeting, name).touch()
        while len(os.listdir(meeting)) < 2:
            time.sleep(0.05)
        assert [path.stem for path in folder.glob("*.kernel")] == [name]
    assert name != "fails"
"""


@pytest.fixture
def project(workplace):
    workplace.write("compiler.py", COMPILER)
    workplace.write("plugin.py", "ANSWER = 'first'")
    return workplace


def run(project, *overrides, **options):
    return project.run("function=compiler:run", "cluster.cpus=1", "history=null", "-m", *overrides, **options)


def printed(outcome, cell="default", attempt=-1):
    lines = (line.split() for line in outcome.log(cell, attempt).splitlines())
    return {words[0]: words[1:] for words in lines if words}


def entries(project):
    return sorted((project.path / ".cache/compile-cache").glob("*.zip"))


def test_an_attempt_starts_with_what_passing_attempts_compiled_in_this_run_and_before(project):
    first = run(project, "vars.name=a,fails,killed,z", "retry.attempts=1")
    assert [printed(first, f"vars.name={name}")["found"] for name in ("a", "fails", "z")] == [
        [],
        ["a"],
        ["a"],
    ]
    second = run(project, "vars.name=b", "compile_cache=private,seeded")
    assert printed(second, "compile_cache=private")["found"] == []
    assert printed(second, "compile_cache=seeded")["found"] == ["a", "z"]
    assert [cell["attempts"][0]["seeded"] for cell in second.cells.values()] == [False, True]
    assert "warning" not in second.output


# Like Inductor, it unpacks an artifact at every load, and names one of the files by its content.
UNPACKER = """
import hashlib, os, pathlib

def run(config):
    folder = pathlib.Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    (folder / "graphs").mkdir(parents=True, exist_ok=True)
    graph = f"compiled in {folder}".encode()
    (folder / "graphs" / hashlib.sha256(graph).hexdigest()).write_bytes(graph)
    for kernel in os.environ["KERNELS"]:
        (folder / f"{kernel}.config").write_text("the same for each kernel")
"""


def test_an_entry_changes_only_when_an_attempt_has_compiled_something_new(project):
    project.write("unpacker.py", UNPACKER)

    def entry_after(kernels):
        project.run("function=unpacker:run", "history=null", env={"KERNELS": kernels})
        (entry,) = entries(project)
        names = [Path(name) for name in zipfile.ZipFile(entry).namelist()]
        return entry.read_bytes(), sorted(name.stem if name.suffix else name.parent.name for name in names)

    first = entry_after("a")
    assert first[1] == ["a", "graphs"]
    assert entry_after("a") == first
    assert entry_after("ab")[1] == ["a", "b", "graphs"]


def test_attempts_and_runs_at_once_see_nothing_of_each_other_and_both_are_stored(project, tmp_path_factory):
    meeting = f"vars.meeting={tmp_path_factory.mktemp('meeting')}"
    common = ("function=compiler:run", "history=null", "retry.attempts=1", meeting)
    runs = [project.start(*common, f"vars.name={name}", f"reports.dir=reports/{name}") for name in "ab"]
    assert [project.finish(process).code for process in runs] == [0, 0]
    assert printed(run(project, "vars.name=c"))["found"] == ["a", "b"]


def test_an_edited_plugin_or_another_gpu_gets_no_stale_code(project, tmp_path_factory):
    env = {"PYTHONPATH": str(FAKE_GPUS), "FAKE_GPUS": str(tmp_path_factory.mktemp("gpus"))}
    arguments = ("vars.name=a", "resources.gpus=1")
    assert printed(run(project, *arguments, env=env)) == {"found": [], "answer": ["first"]}
    assert printed(run(project, *arguments, env={**env, "FAKE_NAME": "Fake L4"}))["found"] == []
    project.write("plugin.py", "ANSWER = 'second'")
    assert printed(run(project, *arguments, env=env)) == {"found": [], "answer": ["second"]}
    project.write("plugin.py", "ANSWER = 'first'")
    assert printed(run(project, *arguments, env=env)) == {"found": ["a"], "answer": ["first"]}


def test_a_failure_that_an_empty_cache_fixes_is_flaky_and_repairs_the_store(project):
    outcome = run(project, "vars.name=poison,victim")
    victim = outcome.cells["vars.name=victim"]
    assert victim["verdict"] == "flaky" and [a["seeded"] for a in victim["attempts"]] == [True, False]
    assert "with an empty compile cache" in victim["reason"] and "the kernel is corrupt" in victim["reason"]
    later = run(project, "vars.name=later")
    assert (later.verdicts, printed(later)["found"]) == ({"default": "passed"}, ["victim"])


def assert_warned_once(outcome, *texts):
    assert outcome.code == 0, outcome.output
    reports = [
        (outcome.folder / name).read_text().replace("\\", "") for name in ("summary.md", "report.html")
    ]
    for report in (" ".join(outcome.output.split()), *reports):
        assert [report.count(text) for text in texts] == [1] * len(texts), report


def test_an_edit_during_the_run_stores_nothing_and_is_reported(project):
    assert_warned_once(run(project, "vars.name=edits"), "plugin.py changed during the run")
    assert entries(project) == []


def test_a_damaged_entry_is_deleted_and_reported(project):
    run(project, "vars.name=a", "vars.content=kernel-bytes")
    (entry,) = entries(project)
    entry.write_bytes(entry.read_bytes().replace(b"kernel-bytes", b"kernel-bites"))
    outcome = run(project, "vars.name=b,c")
    assert_warned_once(outcome, "The compile cache failed for 1 attempt", "was damaged")
    assert [printed(outcome, f"vars.name={name}")["found"] for name in "bc"] == [[], ["b"]]


def test_a_secret_is_never_stored(project):
    outcome = run(project, "vars.name=a", "vars.content=s3cr3t-v4lue", env={"MY_TOKEN": "s3cr3t-v4lue"})
    assert_warned_once(outcome, "holds the secret")
    assert entries(project) == []


def test_a_store_that_cannot_be_written_is_reported_and_fails_no_cell(project):
    project.write(".cache/compile-cache", "a file in the way")
    assert_warned_once(run(project, "vars.name=a,b"), "The compile cache failed for 2 attempts")


def test_the_store_keeps_to_its_size_and_doctor_shows_it(project):
    run(project, "vars.name=a,b,c,d", "vars.size=40000", "compile_cache_size=100KiB")
    assert len(entries(project)) == 2
    assert "2 entries" in project.run("doctor", env={"HF_HUB_OFFLINE": "1"}).output


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_only_an_initialised_cuda_prevents_a_warm_start_and_is_reported(project):
    project.write(
        "cuda.c",
        """
        static int initialised;
        int cuInit(int flags) { initialised = 1; return 0; }
        int cuDeviceGetCount(int *count) { *count = 1; return initialised ? 0 : 3; }
        """,
    )
    build = "gcc -shared -fPIC -Wl,-soname,libcuda.so.1 -o libcuda.so.1 cuda.c"
    subprocess.run(build.split(), cwd=project.path, check=True)
    project.write("loads.py", f"import ctypes; driver = ctypes.CDLL('{project.path}/libcuda.so.1')")
    project.write("initialises.py", "from loads import driver; driver.cuInit(0)")
    outcome = run(project, "vars.name=a,b", "environment.preload=[loads],[initialises]")
    warm = {id: cell["attempts"][0]["warm"] for id, cell in outcome.cells.items()}
    assert warm == {id: "[loads]" in id for id in warm} and len(warm) == 4
    assert_warned_once(outcome, "2 attempts started cold, which cost at least", "initialised CUDA")


def test_a_running_attempt_gets_the_triton_kernels_of_one_that_has_passed(project):
    project.write(
        "kernels.py",
        """
        import os, pathlib, time

        def run(config):
            kernel = pathlib.Path(os.environ["TRITON_CACHE_DIR"], "HASH")
            started = pathlib.Path("started")
            if config.vars.name == "writer":
                while not started.exists():
                    time.sleep(0.05)
                kernel.mkdir(parents=True)
                (kernel / "k.cubin").write_text("code")
                (kernel / "__grp__k.json").write_text(str(kernel / "k.cubin"))
                return
            started.touch()
            while not kernel.exists():
                time.sleep(0.05)
            assert (kernel / "__grp__k.json").read_text() == str(kernel / "k.cubin")
        """,
    )
    outcome = project.run(
        "function=kernels:run", "vars.name=reader,writer", "cluster.cpus=2", "timeout.total=120", "-m"
    )
    assert set(outcome.verdicts.values()) == {"passed"}, outcome.output
    assert len(entries(project)) == 1


def test_cells_of_the_packaged_compile_race_start_empty_unless_the_key_is_set(tmp_path):
    def modes(*overrides):
        (tmp_path / "suites").mkdir(exist_ok=True)
        (tmp_path / "suites/s.yaml").write_text(
            "defaults: [/known_issues/vllm, _self_]\nset: {model: distilgpt2}"
        )
        sweep = ("suite=s", "parallel.tp=2", "parallel.replicas=1,2", *overrides)
        return [
            cell.config["compile_cache"] for cell in matrixrun.load(*sweep, multirun=True, cwd=tmp_path).cells
        ]

    assert modes() == ["seeded", "private"]
    assert modes("compile_cache=seeded") == ["seeded", "seeded"]


def test_flashinfer_builds_a_kernel_once_although_ninja_would_see_new_paths(project):
    """The stand-in follows FlashInfer's layout, and builds whenever it is asked to."""
    project.write("flashinfer/__init__.py", "")
    project.write("flashinfer/jit/__init__.py", "")
    project.write(
        "flashinfer/jit/cpp_ext.py",
        """
        def run_ninja(workdir, ninja_file, verbose):
            print("built", ninja_file.read_text().split()[0])
            (workdir / "op.so").write_text("code")
        """,
    )
    project.write(
        "sampler.py",
        """
        import os, pathlib

        def run(config):
            from flashinfer.jit.cpp_ext import run_ninja
            folder = pathlib.Path(os.environ["FLASHINFER_WORKSPACE_BASE"], "90a/cached_ops/op")
            folder.mkdir(parents=True, exist_ok=True)
            ninja_file, text = folder / "build.ninja", f"{config.vars.flags} {folder}"
            if not ninja_file.exists() or ninja_file.read_text() != text:
                ninja_file.write_text(text)
            run_ninja(folder, ninja_file, False)
        """,
    )
    project.write(
        "suites/s.yaml", "matrix: {step: {a: {vars.flags: O2}, b: {vars.flags: O2}, c: {vars.flags: O3}}}"
    )
    outcome = project.run("suite=s", "function=sampler:run", "cluster.cpus=1")
    assert [outcome.log(f"step={step}") for step in "abc"] == ["built O2\n", "", "built O3\n"], outcome.output

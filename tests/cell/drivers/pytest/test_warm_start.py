"""A suite is collected once, and each test is a fork that behaves as a new process would."""

import json
import shutil
import subprocess

import pytest
from project import Project

pytestmark = pytest.mark.ray

TWO_TESTS = "\ndef test_a(): ...\ndef test_b(): ...\n"
FILES = {
    "state/conftest.py": """
        import os, pathlib, tempfile
        import pytest

        TEMP = tempfile.gettempdir()
        MODEL = pathlib.Path(TEMP, "model")
        os.environ["MODEL_FOLDER"] = str(MODEL)

        @pytest.fixture(autouse=True)
        def model():
            MODEL.mkdir()
            assert (TEMP, os.environ["MODEL_FOLDER"]) == (os.environ["TMPDIR"], str(MODEL))
        """,
    "state/test_state.py": """
        import os, gc, random, signal, tempfile
        import pytest

        with open("state/imports", "a") as file:
            print(os.getpid(), file=file)
        os.environ["SET_AT_IMPORT"] = "yes"
        random.seed(7)
        signal.signal(signal.SIGTERM, print)
        SOURCE = open(__file__)
        CALLS = []

        @pytest.mark.parametrize("n", range(3))
        def test_state(n, tmp_path, pytestconfig):
            CALLS.append(n)
            assert CALLS == [n]
            assert gc.get_threshold()[0] <= 2000
            assert os.environ["SET_AT_IMPORT"] == "yes"
            assert random.random() == random.Random(7).random()
            assert signal.getsignal(signal.SIGTERM) is print
            assert SOURCE.read().startswith("import os")
            assert tmp_path.is_relative_to(os.environ["TMPDIR"])
            assert tempfile.gettempdir() == os.environ["TMPDIR"]
        """,
    "gpus/test_gpus.py": """
        import ctypes, os
        import pytest

        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        AT_IMPORT = os.environ["CUDA_VISIBLE_DEVICES"]
        # A library that restores the environment must not reveal the GPUs to planning.
        os.environ.update(os.environ.copy())
        with open("gpus/seen", "a") as file:
            print("MATRIXRUN_SHARED" in os.environ, getenv(b"CUDA_VISIBLE_DEVICES").decode(), file=file)

        @pytest.mark.skipif(len(AT_IMPORT.split(",")) < 2, reason="needs 2 GPUs")
        @pytest.mark.parametrize("rank", range(len(AT_IMPORT.split(","))))
        def test_rank(rank):
            assert os.environ["CUDA_VISIBLE_DEVICES"] == AT_IMPORT
            print("gpus", AT_IMPORT)
        """,
    "thread/test_thread.py": "import threading, time\n"
    "threading.Thread(target=time.sleep, args=[99], name='poll', daemon=True).start()" + TWO_TESTS,
    "socket/test_socket.py": "import socket\nSERVER = socket.create_server(('127.0.0.1', 0))" + TWO_TESTS,
    "port/test_port.py": "import os\nPORT = os.environ.get('MATRIXRUN_PORT')" + TWO_TESTS,
    "temp/test_temp.py": "import tempfile\nFOLDER = tempfile.TemporaryDirectory()" + TWO_TESTS,
    "filled/conftest.py": """
        import os, tempfile

        DATA = tempfile.gettempdir() + "/data"
        os.makedirs(DATA, exist_ok=True)
        """,
    "filled/test_filled.py": TWO_TESTS,
    "cuda/cuda.c": """
        #include <stdlib.h>
        static int initialised;
        int cuInit(int flags) { return (initialised = *getenv("CUDA_VISIBLE_DEVICES")) ? 0 : 100; }
        int cuDeviceGetCount(int *count) { *count = 1; return initialised ? 0 : 3; }
        """,
    "cuda/conftest.py": """
        import ctypes, os

        if os.environ["CUDA_VISIBLE_DEVICES"] and ctypes.CDLL("cuda/libcuda.so.1").cuInit(0):
            raise RuntimeError("No CUDA GPUs are available")
        """,
    "cuda/test_cuda.py": TWO_TESTS,
    "cache/test_cache.py": """
        import os, pathlib
        import pytest

        @pytest.mark.parametrize("name", "ab")
        def test_compile(name):
            folder = pathlib.Path(os.environ["TRITON_CACHE_DIR"])
            folder.mkdir(exist_ok=True)
            print("found", len(list(folder.iterdir())))
            (folder / name).touch()
        """,
}
HAS_GCC = bool(shutil.which("gcc"))
CASES = {
    "state": {},
    "gpus": {"resources.gpus": 2},
    "thread": {},
    "socket": {},
    "port": {},
    "temp": {},
    "filled": {},
    "cache": {"resources.gpus": 4},  # Its tests then run in turn.
    **({"cuda": {"resources.gpus": 1}} if HAS_GCC else {}),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("warm"))


@pytest.fixture(scope="module")
def outcome(project):
    for name, text in FILES.items():
        project.write(name, text)
    if HAS_GCC:
        build = "gcc -shared -fPIC -Wl,-soname,libcuda.so.1 -o libcuda.so.1 cuda.c"
        subprocess.run(build.split(), cwd=project.path / "cuda", check=True)
    cases = {name: {"set": {"pytest.tests": [name], **values}} for name, values in CASES.items()}
    project.write("suites/s.yaml", json.dumps({"set": {"retry.attempts": 1}, "cases": cases}))
    outcome = project.run("suite=s", "cluster.gpus=4")
    assert set(outcome.verdicts.values()) == {"passed"}, outcome.output
    return outcome


def attempts_of(outcome, case):
    return [cell["attempts"][0] for cell in outcome.results["cells"] if cell["axes"]["case"] == case]


def log_of(outcome, attempt):
    return (outcome.folder / attempt["log"]).read_text()


def test_files_are_imported_for_planning_and_once_for_all_of_their_tests(project, outcome):
    assert [attempt["warm"] for attempt in attempts_of(outcome, "state")] == [True] * 3
    assert len((project.path / "state/imports").read_text().split()) == 2


def test_an_import_counts_the_gpus_of_its_cell(outcome):
    attempts = attempts_of(outcome, "gpus")
    assert [attempt["warm"] for attempt in attempts] == [True] * 2
    for attempt in attempts:
        assert f"gpus {','.join(attempt['gpus'])}\n" in log_of(outcome, attempt)


def test_cuda_finds_no_gpu_in_planning_and_only_leased_ones_after_it(project, outcome):
    planning, *later = (project.path / "gpus/seen").read_text().splitlines()
    assert planning == "False "
    assert set(later) == {f"True {','.join(attempt['gpus'])}" for attempt in attempts_of(outcome, "gpus")}


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("thread", "started the thread 'poll'"),
        ("socket", "left a socket open"),
        ("port", "read MATRIXRUN_PORT"),
        ("temp", "used the temp folder in test_temp.py"),
        ("filled", "used the temp folder in conftest.py"),
        pytest.param("cuda", "initialised CUDA", marks=pytest.mark.skipif(not HAS_GCC, reason="needs gcc")),
    ],
)
def test_what_a_fork_cannot_carry_makes_tests_start_cold_and_is_reported(outcome, case, reason):
    assert [attempt["warm"] for attempt in attempts_of(outcome, case)] == [False] * 2
    assert reason in " ".join(outcome.output.split())
    assert reason in (outcome.folder / "summary.md").read_text().replace("\\", "")


def test_a_test_starts_with_what_another_has_compiled(outcome):
    first, second = sorted(attempts_of(outcome, "cache"), key=lambda attempt: attempt["start"])
    assert "found 0" in log_of(outcome, first)
    assert "found 1" in log_of(outcome, second)
    assert (second["seeded"], second["warm"]) == (True, True)

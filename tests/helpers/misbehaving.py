"""Cells that misbehave as real ones do. Run one as a function, or as `python misbehaving.py NAME`."""

import ctypes
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

SLEEP = [sys.executable, "-c", "import time; time.sleep(600)"]


def run(config):
    globals()[config["vars"]["do"]]()


def follow_script(config):
    """Log the attempt, and run the function that `vars.script` names for it. The last one named repeats."""
    values = config["vars"]
    with Path(values["attempt_log"]).open("a") as attempt_log:
        attempt_log.write(f"{values['n']} {attempt()}\n")
    steps = values["script"].split("+")
    globals()[steps[min(attempt(), len(steps)) - 1]]()


def attempt():
    return int(os.environ["MATRIXRUN_ATTEMPT"])


def keep(name, value):
    Path(os.environ["MATRIXRUN_OUT"], name).write_text(json.dumps(value))


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.02)


def passes():
    print("fine")


def fails():
    assert 1 + 1 == 3, "arithmetic is broken"


def handles_an_error():
    import traceback

    try:
        raise ValueError("only a scare")
    except ValueError:
        traceback.print_exc()


def works_on_after_an_error():
    handles_an_error()
    time.sleep(2.5)


def exits_early():
    os._exit(0)


def exits_with_3():
    os._exit(3)


def segfaults():
    ctypes.string_at(0)


def imports_what_is_missing():
    import no_such_module_anywhere  # noqa: F401


def escapes():
    """One child each that calls setsid, double-forks, ignores SIGTERM and clears its environment."""
    subprocess.Popen(SLEEP, start_new_session=True)
    subprocess.run(["sh", "-c", "setsid sleep 601 &"], check=True)
    subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 602"])
    subprocess.Popen(["/bin/sleep", "603"], env={})


def shuts_down_slowly():
    subprocess.Popen(["sleep", "0.3"])


def leaves_a_thread():
    threading.Thread(target=time.sleep, args=(600,)).start()


def leaves_shared_memory():
    name = f"{os.environ.get('SEGMENT', 'matrixrun-test')}-{os.getpid()}-{time.time_ns()}"
    keep("names", [name, f"sem.{name}"])
    with Path("/dev/shm", name).open("wb") as segment:
        segment.truncate(4096)
        libc = ctypes.CDLL(None)
        libc.sem_open(f"/{name}".encode(), os.O_CREAT, 0o600, 1)
        time.sleep(2)  # Long enough to be seen where /dev/shm cannot be private.


def leaves_temp_files():
    folder = Path(tempfile.mkdtemp(), "locked")
    folder.mkdir()
    (folder / "file").touch()
    folder.chmod(0o500)
    keep("folder", str(folder))


def kills_its_group():
    subprocess.Popen(SLEEP, start_new_session=True)
    os.killpg(0, signal.SIGKILL)


def kills_its_supervisor_once():
    if attempt() == 1:
        subprocess.Popen(SLEEP, start_new_session=True)
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)


def stops_its_supervisor():
    keep("token", os.environ.get("HF_TOKEN"))
    subprocess.Popen(SLEEP, start_new_session=True)
    os.kill(os.getppid(), signal.SIGSTOP)
    time.sleep(600)


def terminates_its_supervisor():
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(600)


def stops_its_fork_server_and_guard():
    from matrixrun.cell.processes import ancestors

    _, server, guard, *_ = ancestors(os.getppid())
    os.kill(guard, signal.SIGSTOP)
    os.kill(server, signal.SIGSTOP)


def clears_its_environment():
    os.environ.clear()


def sends_malformed_messages():
    cause = {"$matrixrun_type": "Cause", "type": 1, "message": None, "kind": []}
    messages = [
        {"$matrixrun_type": "PhaseStarted", "name": {"a": 1}},
        {"$matrixrun_type": "LeakFound", "kind": None, "detail": 3},
        {"$matrixrun_type": "Result", "metrics": [1]},
        {"$matrixrun_type": "Result", "cause": cause},
        {"$matrixrun_type": []},
    ]
    with Path(os.environ["MATRIXRUN_CHANNEL"]).open("a") as channel:
        channel.write("\n".join([*map(json.dumps, messages), "[" * 5000, "an unfinished line"]))


def locks_its_folder():
    keep("token", os.environ.get("HF_TOKEN"))
    out = Path(os.environ["MATRIXRUN_OUT"])
    out.chmod(0)
    out.parent.chmod(0)


def links_to_a_secret():
    out, shared = (
        Path(os.environ["MATRIXRUN_OUT"]),
        Path(tempfile.mkdtemp(dir=os.environ["MATRIXRUN_SHARED"])),
    )
    token = os.environ["HF_TOKEN"]
    (shared / "settings").write_text(f"token={token}")
    (out / "file").symlink_to(shared / "settings")
    (out / "folder").symlink_to(shared)
    (out / f"named-{token}").touch()
    print(token)


def logs_an_error_and_loads():
    """Log a traceback as a vLLM worker does after a failed NVLink query, and then work in silence."""
    prefix = "(Worker_TP0 pid=7) ERROR 12-25 07:00:00 [cuda.py:822]"
    print(prefix, "NVLink detection failed.")
    print(prefix, "Traceback (most recent call last):")
    print(prefix, '  File "/vllm/platforms/cuda.py", line 815, in is_fully_connected')
    print(prefix, "    status = pynvml.nvmlDeviceGetP2PStatus(handle, peer)")
    print(prefix, "ValueError: Not Supported", flush=True)
    subprocess.run(["sleep", "3"], check=True)


def loses_a_rank_after_a_logged_error():
    logs_an_error_and_loads()
    time.sleep(2)
    rank_is_killed()


def _spin(name, seconds):
    Path("/proc/self/comm").write_text(name)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        sum(range(100_000))
        time.sleep(0.01)


def compiles_in_silence():
    compiler = multiprocessing.get_context("fork").Process(target=_spin, args=("cicc", 7))
    compiler.start()
    compiler.join()


def spins_beside_a_dead_rank():
    multiprocessing.get_context("fork").Process(target=_bad_rank).start()
    _spin("python", 600)


def stuck_in_a_collective():
    time.sleep(600)


def hangs():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    multiprocessing.get_context("fork").Process(target=stuck_in_a_collective).start()
    time.sleep(600)


def redraws():
    for tick in range(6000):
        print(f"\rLoading:  40%|####      | 2/5 [00:{tick % 60:02}<?, {tick}.5s/it]", end="", flush=True)
        time.sleep(0.1)


def repeats():
    for tick in range(6000):
        print(
            f"INFO {time.strftime('%m-%d %H:%M:%S')} still waiting for rank 1 after {tick} seconds",
            flush=True,
        )
        time.sleep(0.1)


def advances():
    for step in range(60):
        print(f"\r{step}/60", end="", flush=True)
        time.sleep(0.1)


def _bad_rank():
    raise TypeError("forward() got an unexpected keyword argument 'cache'")


def rank_raises():
    multiprocessing.get_context("fork").Process(target=_bad_rank).start()
    time.sleep(600)


def rank_is_killed():
    rank = subprocess.Popen(SLEEP)
    time.sleep(1)
    rank.kill()
    time.sleep(600)


def works_on_after_a_failed_probe():
    subprocess.run([sys.executable, "-c", "import time; time.sleep(1); import no_such_kernel"], check=False)
    time.sleep(4)


def rank_dies_at_once():
    if not os.fork():
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


def kills_a_rank_at_shutdown():
    from matrixrun.cell import channel

    rank = subprocess.Popen(SLEEP)
    channel.send(channel.PhaseStarted("shutdown"))
    time.sleep(1)
    rank.kill()
    time.sleep(4)
    rank.wait()


def floods():
    block = "".join(f"token {n} of a long and dull answer\n" for n in range(1000))
    print("the first line")
    sys.stdout.write(block * 40)
    import traceback

    try:
        [][5]
    except IndexError:
        traceback.print_exc(file=sys.stdout)
    sys.stdout.write(
        "ERROR vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.\n" * 50_000
    )
    print("the last line", flush=True)
    os._exit(1)


def floods_for_ever():
    while True:
        sys.stdout.write("the same line, for ever\n" * 1000)


def prints_any_bytes():
    sys.stdout.buffer.write(bytes(range(256)) * 4 + b"\n")
    raise RuntimeError("bad \x00\x1b[31m <bytes> ]]> \udcff")


def port_taken_once():
    if attempt() == 1:
        with socket.create_server(("127.0.0.1", 0)) as holder:
            socket.create_server(holder.getsockname())


def port_always_taken():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        socket.create_server(holder.getsockname())


def killed_once():
    if attempt() == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def fails_once():
    assert attempt() > 1, "not yet"


def out_of_memory():
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")


def records_its_world():
    keep("environ", dict(os.environ))
    keep("world", {"cwd": str(Path.cwd()), "temp": tempfile.gettempdir(), "pid": os.getpid()})


if __name__ == "__main__":
    globals()[sys.argv[1]]()

"""Killing process trees, and finding their shared memory."""

import mmap
import os
import subprocess
import sys

import pytest

from matrixrun.cell import processes


@pytest.fixture
def shell_with_child():
    script = "sleep 600 & echo $!; wait"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True) as shell:
        child = processes.get_process(int(shell.stdout.readline()))
        yield shell, child
        processes.kill([child])
        shell.kill()


def is_alive(pid):
    process = processes.get_process(pid)
    return process is not None and not process.dead


def test_kill_returns_once_the_process_is_dead(shell_with_child):
    _, child = shell_with_child
    processes.kill([child])
    assert not is_alive(child.pid)


def test_kill_spares_a_later_process_with_the_same_pid(shell_with_child):
    _, child = shell_with_child
    processes.kill([child._replace(start_time=child.start_time - 1)])
    assert is_alive(child.pid)


def test_kill_group_kills_the_leaders_children_too(shell_with_child):
    shell, child = shell_with_child
    processes.kill_group(shell)
    assert processes.describe_exit(shell.returncode) == "was killed by SIGKILL"
    assert processes.wait_until(lambda: not is_alive(child.pid), 60)


def test_kill_descendants_gives_up_on_a_process_that_survives_and_returns_it():
    """No test can make a process survive SIGKILL, so this one withholds the signal."""
    script = """
import subprocess
from matrixrun.cell import processes
child = subprocess.Popen(["sleep", "600"])
processes.send_signal, processes._KILL_TIMEOUT = lambda *_: None, 0.1
print([process.pid for process in processes.kill_descendants()] == [child.pid])
child.kill()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "True\n"


def test_mapped_shared_memory_is_found_by_name_and_keeps_its_inode_once_deleted():
    name = f"matrixrun-test-{os.getpid()}"
    path = processes.SHM_FOLDER / name
    path.write_bytes(b"x")
    try:
        inode = processes.shared_memory_files()[name]
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0):
            assert processes.mapped_shared_memory([os.getpid()], r"matrixrun-test-\d+$") == {(name, inode)}
            assert processes.mapped_shared_memory([os.getpid()], "test-") == set()
            path.unlink()
            assert [found for _, found in processes.mapped_shared_memory([os.getpid()], name)] == [inode]
    finally:
        path.unlink(missing_ok=True)


def test_has_exited_leaves_the_child_to_be_reaped(shell_with_child):
    shell, _ = shell_with_child
    assert not processes.has_exited(shell.pid)
    shell.kill()
    assert processes.wait_until(lambda: processes.has_exited(shell.pid), 30)
    assert shell.wait() == -9 and processes.has_exited(shell.pid)

"""Carries across the fork what the tests' imports have set up, so that a warm start equals a cold one."""

import contextlib
import ctypes
import fcntl
import os
import random
import re
import signal
import sys
import weakref
from pathlib import Path
from typing import Any

from matrixrun.cell import processes

_SIGNALS = (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)  # The supervisor handles these.
_OMP_PAUSE_HARD = 2
_LARGEST_CHOSEN_SEED = 2**32  # The seed that torch draws for itself has 64 bits.


def open_files() -> dict[int, str]:
    """Return what each of this process's descriptors refers to."""
    files = {}
    for link in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            files[int(link.name)] = str(link.readlink())
    return files


def access_mode(descriptor: int) -> int:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE


class ImportState:
    """Is created before pytest starts. `save` is called in the fork server, and `restore` in each attempt."""

    def __init__(self) -> None:
        self._environ_before = dict(os.environ)
        self._handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        self._is_random_seeded = False
        self._seed_random = random.seed
        random.seed = self._note_seed

    def _note_seed(self, a: Any = None, version: int = 2) -> None:
        self._is_random_seeded = a is not None
        self._seed_random(a, version)

    def save(self) -> None:
        before, server_folder = self._environ_before, self._environ_before["TMPDIR"]
        self._variables = {
            name: os.environ.get(name)
            for name in {*before, *os.environ}
            if os.environ.get(name) != before.get(name)
            and not (server_folder in before.get(name, "") and server_folder in os.environ.get(name, ""))
        }
        self._folder = Path.cwd()
        handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        self._handlers = {number: new for number, new in handlers.items() if new != self._handlers[number]}
        self._save_generators()
        self._save_files()
        # The first attempt to exit would otherwise remove a library's `TemporaryDirectory` for all others.
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False
        _stop_openmp_threads()

    def restore(self) -> None:
        for name, value in self._variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        os.chdir(self._folder)
        for number, handler in self._handlers.items():
            if handler is not None:
                signal.signal(number, handler)
        self._restore_generators()
        self._restore_files()

    def _save_generators(self) -> None:
        random.seed = self._seed_random
        self._random_state = random.getstate() if self._is_random_seeded else None
        numpy = sys.modules.get("numpy.random")
        # NumPy drops the generator's seed sequence when it is given a seed.
        is_seeded = numpy and getattr(numpy.mtrand._rand._bit_generator, "_seed_seq", True) is None
        self._numpy_state = numpy.get_state() if numpy and is_seeded else None

    def _restore_generators(self) -> None:
        """Continue the generators that were seeded. The others draw different numbers in each attempt."""
        if self._random_state:
            random.setstate(self._random_state)
        if self._numpy_state:
            sys.modules["numpy.random"].set_state(self._numpy_state)
        generator = getattr(sys.modules.get("torch"), "default_generator", None)
        if generator and generator.initial_seed() > _LARGEST_CHOSEN_SEED:
            generator.seed()

    def _save_files(self) -> None:
        files = open_files()
        # pytest and faulthandler keep copies of the output's descriptor, which is still the server's log.
        self._outputs = [number for number, target in files.items() if number > 2 and target == files[1]]
        self._offsets = {
            number: os.lseek(number, 0, os.SEEK_CUR)
            for number in files
            if Path(f"/proc/self/fd/{number}").is_file() and access_mode(number) == os.O_RDONLY
        }

    def _restore_files(self) -> None:
        for number in self._outputs:
            os.dup2(1, number, inheritable=False)
        # Forks share the position in an open file, such as an image that a test file has opened.
        for number, offset in self._offsets.items():
            with contextlib.suppress(FileNotFoundError):
                copy = os.open(f"/proc/self/fd/{number}", os.O_RDONLY)
                os.lseek(copy, offset, os.SEEK_SET)
                os.dup2(copy, number, inheritable=os.get_inheritable(number))
                os.close(copy)


def _stop_openmp_threads() -> None:
    """End the threads that computing with tensors has started. A fork would wait for them for ever."""
    maps = os.fsdecode(processes.read_proc_file(os.getpid(), "maps"))
    for path in set(re.findall(r" (/.*/libgomp[^/]*)$", maps, re.MULTILINE)):
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(path).omp_pause_resource_all(_OMP_PAUSE_HARD)

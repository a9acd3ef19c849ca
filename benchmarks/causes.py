"""How often the analyser names the right cause, and how fast it reads.

    python benchmarks/causes.py accuracy FOLDER    # logs, with a labels.json
    python benchmarks/causes.py speed [--megabytes 100 1000]

A label is {file, root_type, root_contains, kinds}, with a null root_type for a healthy log. A cause is
right if it holds that text in its type, message or source line, and has that type. An error that the log
prints without a type may have any.
"""

import argparse
import json
import multiprocessing
import random
import re
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from matrixrun.cli.log_file import diagnose_log
from matrixrun.config.causes import load_causes
from matrixrun.core.cause import Cause
from matrixrun.diagnose.analyser import LogAnalyser
from matrixrun.diagnose.patterns import ErrorPatterns

PATTERNS = ErrorPatterns(load_causes([Path(__file__).parents[1] / "conf"]))
EXCEPTION = re.compile(r"(?:^|\s)(?:\w+\.)*([A-Z]\w*(?:Error|Exception))(?:\(\w+\))?(?:: (.*)|$)")
CHUNK = 64 * 1024


def printed_exceptions(path: Path) -> list[Cause]:
    """Return every `SomeError: …` line. The baselines use our kinds, so only the choice of error differs."""
    lines = path.read_text(errors="replace").splitlines()
    found = [(m[1], m[2] or "") for line in lines if " raise " not in line and (m := EXCEPTION.search(line))]
    return [Cause(type=type, message=text, kind=PATTERNS.classify_kind(type, text)) for type, text in found]


def diagnose(path: Path) -> Cause | None:
    with path.open("rb") as stream:
        return diagnose_log(stream, PATTERNS)


METHODS: dict[str, Callable[[Path], Cause | None]] = {
    "matrixrun": diagnose,
    "first exception": lambda path: next(iter(printed_exceptions(path)), None),
    "last exception": lambda path: next(reversed(printed_exceptions(path)), None),
}


def is_correct(cause: Cause | None, label: dict[str, Any], folder: Path) -> bool:
    if cause is None:
        return False
    text = f"{cause.type}: {cause.message}\n{cause.code or ''}"
    type = label["root_type"]
    has_type = type.startswith("SIG") or f"{type}:".encode() in (folder / label["file"]).read_bytes()
    return (cause.type == type or not has_type) and label["root_contains"] in text


def accuracy(folder: Path) -> int:
    labels = json.loads((folder / "labels.json").read_text())
    failures = [label for label in labels if label["root_type"]]
    healthy = [label for label in labels if not label["root_type"]]
    print(f"{'':16} {'right cause':>12} {'right kind':>12} {'healthy, no cause':>18}")
    misses = []
    for name, method in METHODS.items():
        found = {label["file"]: method(folder / label["file"]) for label in labels}
        right_causes = [label for label in failures if is_correct(found[label["file"]], label, folder)]
        right_kinds = [
            label for label in failures if (cause := found[label["file"]]) and cause.kind in label["kinds"]
        ]
        no_cause = [label for label in healthy if found[label["file"]] is None]
        total = len(failures)
        print(f"{name:16} {f'{len(right_causes)}/{total}':>12} {f'{len(right_kinds)}/{total}':>12}", end="")
        print(f" {f'{len(no_cause)}/{len(healthy)}':>18}")
        if method is diagnose:
            wrong = [
                label
                for label in labels
                if label not in no_cause and not (label in right_causes and label in right_kinds)
            ]
            misses = [(label, found[label["file"]]) for label in wrong]
            on_target = (
                len(right_causes) >= 0.95 * total and len(right_kinds) >= 0.9 * total and no_cause == healthy
            )
    for label, cause in misses:
        print(f"\n{label['file']}: wanted {label['root_type']}: {label['root_contains']} {label['kinds']}")
        print(f"  got {str(cause)[:200]}" + (f" [{cause.kind}], line {cause.line}" if cause else ""))
    return 0 if on_target else 1


def traceback(prefix: str, last: str) -> str:
    lines = ["Traceback (most recent call last):"]
    for depth in range(6):
        lines += [
            f'  File "/opt/venv/lib/python3.12/site-packages/vllm/v1/engine/core.py", line {depth}, in step',
            "    outputs = self.model_executor.execute_model(scheduler_output)",
        ]
    return "".join(f"{prefix}{line}\n" for line in [*lines, last])


def random_words(rng: random.Random) -> str:
    return " ".join("".join(rng.choices("ghijklmnopqrstuvwxyz", k=6)) for _ in range(8))


def log_prefix(rng: random.Random, level: str) -> str:
    return f"(EngineCore pid={rng.randrange(9999)}) {level} 06-13 17:32:{rng.randrange(10, 60)} [core.py:51] "


ENGINE_DEAD = "EngineDeadError: EngineCore encountered an issue. See stack trace (above) for the root cause."
FILLERS: dict[str, Callable[[random.Random], str]] = {
    "healthy output": lambda rng: f"{log_prefix(rng, 'INFO')}Finished request: {random_words(rng)}\n",
    "progress bars": lambda rng: f"\rProcessed prompts: {rng.randrange(99)}%|███  | [00:01<00:02, 3.1it/s]",
    "one endless line": random_words,
    "repeated tracebacks": lambda rng: traceback(log_prefix(rng, "ERROR"), ENGINE_DEAD),
    "distinct tracebacks": lambda rng: traceback(
        log_prefix(rng, "ERROR"), f"{ENGINE_DEAD} {random_words(rng)}"
    ),
}


def generate_log(filler: str, size: int) -> Iterator[bytes]:
    """Yield a log of filler with one real error in the middle."""
    rng, pool = random.Random(0), bytearray()
    while len(pool) < 8 * 2**20:
        pool += FILLERS[filler](rng).encode()
    for half in range(2):
        for index in range(size // 2 // CHUNK):
            start = index * CHUNK % len(pool)
            chunk = bytes(pool[start : start + CHUNK])
            # Each pass over the pool changes one letter, or the scanner would skip it as repeats.
            cycle = index * CHUNK // len(pool) + half * 31
            yield (
                chunk.replace(b"z", bytes([0x80 + cycle % 64])) if filler == "distinct tracebacks" else chunk
            )
        if not half:
            yield b"\n" + traceback("(Worker_TP1 pid=7) ", "TypeError: the needle").encode()


def measure(filler: str, size: int) -> tuple[float, float, bool]:
    analyser, seconds = LogAnalyser(PATTERNS), 0.0
    for chunk in generate_log(filler, size):
        start = time.process_time()
        analyser.feed(chunk)
        seconds += time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return seconds, peak, str(analyser.close()) == "TypeError: the needle"


def speed(megabytes: list[int], fillers: list[str]) -> int:
    print(f"{'log':20} {'MB':>6} {'CPU s':>7} {'MB/s':>7} {'peak MB':>8}  cause")
    all_found = True
    for filler in fillers:
        for size in megabytes:
            # A new process each time, so that the peak is this log's.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, peak, found = pool.submit(measure, filler, size * 10**6).result()
            all_found &= found
            figures = f"{size:6} {seconds:7.2f} {size / seconds:7.0f} {peak:8.0f}"
            print(f"{filler:20} {figures}  {'found' if found else 'MISSED'}", flush=True)
    return 0 if all_found else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    modes.add_parser("accuracy").add_argument("folder", type=Path)
    timing = modes.add_parser("speed")
    timing.add_argument("--megabytes", type=int, nargs="+", default=[10, 100])
    timing.add_argument("--logs", nargs="+", choices=FILLERS, default=list(FILLERS))
    args = parser.parse_args()
    return accuracy(args.folder) if args.mode == "accuracy" else speed(args.megabytes, args.logs)


if __name__ == "__main__":
    sys.exit(main())

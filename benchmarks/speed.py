"""Measures each speed target side by side with its peer, and prints the table of docs/performance.md.

python benchmarks/speed.py [PART...] [--quick]
"""

import argparse
import compileall
from pathlib import Path

import bisecting
import budgets
import cuda
import dispatching
import engines
import existing_tests
import gate_errors
import gpu
import overhead
import planning
import planted_faults
import schedules
import scoring
import serving
import shared_engine
from measuring import HEADER

import matrixrun

PARTS = {
    "engines": engines.measure,
    "warm": engines.measure_warm,
    "sharing": shared_engine.measure,
    "cuda": cuda.measure,
    "budgets": budgets.measure,
    "gpu": gpu.measure,
    "overhead": overhead.measure,
    "pytest": existing_tests.measure,
    "pytest-cold": existing_tests.measure_cold,
    "schedules": schedules.measure,
    "parts": schedules.measure_parts,
    "planning": planning.measure,
    "streams": serving.measure_streams,
    "serving": serving.measure,
    "scoring": scoring.measure,
    "gates": gate_errors.measure,
    "faults": planted_faults.measure,
    "bisect-search": bisecting.measure_search,
    "bisect": bisecting.measure_planted,
    "bisect-releases": bisecting.measure_releases,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [*PARTS, "dispatching"]
    parser.add_argument("parts", nargs="*", metavar="|".join(names), help="default: all")
    parser.add_argument("--quick", action="store_true", help="fewer repeats, and not the slowest peers")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(names):
        parser.error(f"no part is named {', '.join(sorted(unknown))}")
    # The peers are installed, and so have their bytecode.
    compileall.compile_dir(Path(matrixrun.__file__).parent, quiet=1)
    print(HEADER, flush=True)
    for name in arguments.parts or names:
        if name in PARTS:
            print(*PARTS[name](arguments.quick), sep="\n", flush=True)
        else:
            dispatching.main()


if __name__ == "__main__":
    main()

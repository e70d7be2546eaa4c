"""Run an earsweep command on the test suite's simulated GPU, and print its counts to standard error.

    python bench/gpu/simulated_gpu.py sweep ears --model resnet18.a1_in1k --size 112 --device cuda --out run

The figures are those that the GPU path computes. The time means nothing. Workers simulate a GPU each, and
their counts are left out. A script in place of COMMAND, such as bench/gpu_check, runs on it with no counts.
"""

import argparse
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MAX_MEMORY = 80 * 10**9


def main() -> None:
    sys.path[:0] = [str(ROOT / folder) for folder in ("", "engine", "kernels")]
    from earsweep.cli.app import main as earsweep
    from earsweep.core.memory import free_host_memory, parse_bytes
    from tests.simulated_gpu import environment, simulated_gpu

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gpu-memory", type=parse_bytes, help="default: half of the free host memory")
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND ARGS")
    args = parser.parse_args()

    memory = args.gpu_memory or min(MAX_MEMORY, free_host_memory() // 2)
    os.environ |= environment(memory, args.gpus)
    if args.command and "/" in args.command[0]:
        program = [sys.executable] * args.command[0].endswith(".py") + args.command
        os.execve(program[0], program, os.environ | {"PYTHON": sys.executable})
    sys.argv[1:] = args.command
    with simulated_gpu(memory, args.gpus) as gpu:
        try:
            earsweep()
        except SystemExit as stop:
            status = stop.code
        finally:
            counts = {
                "host waits": 0,
                "launches": 0,
                **gpu.counts,
                "peak bytes": max(gpu.peak.values() or [0]),
            }
            counts |= {f"host waits: {cause}": count for cause, count in gpu.waits.items()}
            print("On the simulated GPU:", file=sys.stderr)
            for name, count in sorted(counts.items(), key=lambda entry: entry[0].lower()):
                print(f"{count:>18,}  {name}", file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    main()

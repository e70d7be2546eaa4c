"""The steps of `bench/gpu_check`, the most telling first. One failure does not stop the rest.

Exits with 1 if a step fails or misses its target, and with 2 if there is no GPU.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from agreement import distance

from earsweep.data.synthetic import write_ears

ROOT = Path(__file__).resolve().parents[2]
OK, SLOW, FAILED = "ok", "SLOW", "FAILED"
MIN_COSINE = 0.9995  # of a template with the CPU's, which allows for the decoder beside the precision
EARSWEEP = ("-m", "earsweep")

Outcome = tuple[str, str]  # one of the three states, and one line that says what was found


class StepFailed(Exception):
    """A program crashed or ran out of time."""


@dataclass
class Run:
    """One step's programs. Their output goes to the step's files in `out`."""

    out: Path
    name: str
    deadline: float
    small: bool

    def sized(self, full: list[object], small: list[object]) -> list[object]:
        return small if self.small else full

    def python(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        log = self.out / f"{self.name}.log"
        try:
            with log.open("w") as errors:
                done = subprocess.run(
                    [sys.executable, *map(str, arguments)],
                    cwd=ROOT,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    text=True,
                    timeout=self.deadline - time.monotonic(),
                )
        except subprocess.TimeoutExpired as error:
            (self.out / f"{self.name}.txt").write_bytes(error.stdout or b"")
            raise StepFailed("it ran out of time") from error
        (self.out / f"{self.name}.txt").write_text(done.stdout)
        done.stderr = log.read_text()
        return done

    def json(self, *arguments: object) -> tuple[Any, bool]:
        """What a program prints, and whether it exited with 0."""
        done = self.python(*arguments)
        try:
            return json.loads(done.stdout), not done.returncode
        except ValueError as error:
            last = done.stderr.strip().rpartition("\n")[2]
            raise StepFailed(f"exit status {done.returncode}: {last}") from error


def doctor(run: Run) -> Outcome:
    found, passed = run.json(*EARSWEEP, "doctor", "--device", "auto", "--json")
    checks = {check["name"]: check for check in found["checks"]}
    if found["device"] == "cpu":
        print(f"gpu_check: torch sees no GPU, so nothing was checked: {checks['driver']['detail']}.")
        sys.exit(2)
    wanted = ("earsweep", "python", "torch", "triton", "cupy", "nvidia-dali")
    versions = [f"{name} {number}" for name, number in found["versions"].items() if name.startswith(wanted)]
    lines = [f"{found['hardware']['gpu']}; driver {checks['driver']['detail']}", ", ".join(versions)]
    lines += [f"{name}: {check['detail']}" for name, check in checks.items() if check["ok"] is False]
    return OK if passed else FAILED, "\n".join(lines)


def sweep(run: Run) -> Outcome:
    """With so little memory that layers are derived and passes start from a kept block, as in a large job.

    DALI's figures are only reported.
    """
    lines, passed = [], True
    with tempfile.TemporaryDirectory() as scratch:
        job = [write_ears(Path(scratch, "ears"), *((10, 4) if run.small else (100, 6))), "--size", 112]
        job += ["--model", "resnet18", "--random-weights", "--norms", "all", "--orient", "none", "--json"]
        job += ["--layers", *run.sized(["layer1.0.*,layer2.1.*,layer3.0.*"], ["layer1.0.bn1,layer1.0.act1"])]
        run.json(*EARSWEEP, "sweep", *job, "--device", "cpu", "--out", Path(scratch, "cpu"))
        job += ["--device", "cuda", *run.sized(["--memory", "600MB"], [])]

        def backends(decoder: str) -> dict[str, str]:
            run.json(*EARSWEEP, "sweep", *job, "--decoder", decoder, "--out", Path(scratch, decoder))
            return json.loads(Path(scratch, decoder, "run.json").read_text())["backends"]

        for decoder in ["pillow"] + ["dali"] * bool(find_spec("nvidia") and find_spec("nvidia.dali")):
            used = backends(decoder)
            found = distance(Path(scratch, "cpu"), Path(scratch, decoder))
            gaps, ops = found["largest"], ", ".join(f"{op} {used[op]}" for op in ("pack", "product", "sort"))
            text = f"{found['rows']} rows within {gaps['eer']:.2g} in EER and {gaps['rank1']:.2g} in rank-1"
            lines.append(f"{decoder}: {text} of the CPU ({ops})")
            if found["beyond"]:
                lines[-1] += f"; too far: {', '.join(found['beyond'][:3])}"
                passed &= decoder == "dali"  # which is why `auto` takes Pillow for so small a set
    return OK if passed else FAILED, "\n".join(lines)


def embed(run: Run) -> Outcome:
    small = ["--model", "test_resnet", "--size", 32, "--images", 128, "--batch", 32]
    found, met = run.json("bench/gpu/embed_rate.py", *run.sized([], small))
    lines = [
        f"{decoder}: {each['images_per_second']:,.0f} images/s in {each['precision']}, {each['share']:.0%} "
        f"of the bare network (target: 90%); cosine with the CPU {each['least_cosine']:.5f}"
        for decoder, each in found.items()
    ]
    agrees = all(each["least_cosine"] >= MIN_COSINE for each in found.values())
    return FAILED if not agrees else OK if met else SLOW, "\n".join(lines)


def goal(run: Run) -> Outcome:
    small = run.sized([], ["--model", "test_resnet", "--size", 32, "--images", 32])
    found, met = run.json("bench/gpu/goal.py", *small)
    other, _ = run.json("bench/gpu/goal.py", *small, "--products", "fp16")
    stages = ", ".join(f"{name} {seconds:.0f}" for name, seconds in found["stages"].items())
    job = f"{found['rows']} rows of {found['images']:,} images in {found['passes']} pass(es)"
    peak = f"{found['peak_memory']['gpu'] / 1e9:.1f} GB, decoder {found['backends']['decoder']}"
    fp16 = f"without int8: product {other['stages']['product']:.0f}, total {other['stages']['total']:.0f}"
    return OK if met else SLOW, f"{job}, {peak}\nseconds: {stages} (goal: 120)\n{fp16}"


def scoring(run: Run) -> Outcome:
    with tempfile.TemporaryDirectory() as scratch:
        small = [write_ears(Path(scratch), 2, 4), "--size", 32]
        small += ["--images", 64, "--values", 20_000, "--dense", 64]
        small += ["--model", "test_resnet", "--batch", 4, "--repeats", 2, "--seconds", 0.01]
        job = run.sized(["--model", "resnet50", "--size", 224, "--precision", "fp16"], small)
        found, _ = run.json(*EARSWEEP, "bench", *job, "--device", "cuda", "--json")
    share = found["scoring_tflops"] / found["dense_tflops"]
    rates = ", ".join(f"{name} {rate:,.0f}" for name, rate in found["images_per_second"].items())
    text = f"{share:.0%} of the dense {found['dense_tflops']:.0f} TFLOP/s (target: 60%)\nimages/s: {rates}"
    return OK if share >= 0.6 else SLOW, text


def fan(run: Run) -> Outcome:
    found, met = run.json("bench/speed/fan.py", "--device", "cuda", *run.sized([], ["--images", 8]))
    rates = found["canvases_per_second"]
    return OK if met else SLOW, f"{rates['triton']:,.0f} canvases/s, and {rates['kornia']:,.0f} with kornia"


def handcrafted(run: Run) -> Outcome:
    found, met = run.json("bench/speed/handcrafted.py", "--device", "cuda", *run.sized([], ["--images", 4]))
    rates, seconds = found["images_per_second"], found["chi_square"]["seconds"]
    return (
        OK if met else SLOW,
        f"LBP {rates['lbp']:,.0f} and HOG {rates['hog']:,.0f} images/s, chi-square {seconds:.1f} s",
    )


def plain(run: Run) -> Outcome:
    """On few images, since the plain script sorts all pairs of every layer on one core."""
    with tempfile.TemporaryDirectory() as scratch:
        data = write_ears(Path(scratch), *((4, 3) if run.small else (164, 6)))
        job = [data, "--device", "cuda", "--random-weights", "--repeats", 1]
        found, agree = run.json("bench/speed/sweep.py", *job)
    text = f"{found['speed_up']:.1f} times as fast as a plain script on {found['images']} images"
    return OK if agree else FAILED, f"{text}, and within {found['largest_difference']:.2g} of it"


def tests(run: Run) -> Outcome:
    chosen = run.sized([], ["tests/core/test_ops.py", "tests/scoring/test_backend.py"])
    done = run.python("-m", "pytest", "-m", "gpu", "-q", "-p", "no:cacheprovider", "--tb=short", *chosen)
    lines = done.stdout.strip().splitlines() or [done.stderr.strip()]
    failures = [line[:100] for line in lines if line.startswith(("FAILED", "ERROR"))]
    return FAILED if done.returncode else OK, "\n".join([lines[-1], *failures[:3]])


# Each with its limit in seconds, which only stops a step that hangs.
STEPS: dict[Callable[[Run], Outcome], int] = {
    doctor: 180,
    sweep: 300,
    embed: 300,
    goal: 600,
    scoring: 240,
    fan: 120,
    handcrafted: 180,
    plain: 300,
    tests: 1200,
}


def main() -> None:
    names = [step.__name__ for step in STEPS]
    parser = argparse.ArgumentParser("bench/gpu_check", description=__doc__)
    parser.add_argument("out", type=Path, nargs="?", default=Path("gpu-check"), metavar="FOLDER")
    parser.add_argument(
        "--steps", nargs="+", choices=names, default=names, help="default: all, in this order"
    )
    parser.add_argument("--small", action="store_true", help="rehearse at a size whose speed means nothing")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    summary, passed = [], True
    for step, limit in STEPS.items():
        if (name := step.__name__) not in args.steps:
            continue
        print(f"{name} ...", file=sys.stderr)
        start = time.monotonic()
        try:
            state, text = step(Run(args.out.resolve(), name, start + limit, args.small))
        except StepFailed as error:
            state, text = FAILED, str(error)
        state = OK if state == SLOW and args.small else state
        passed &= state == OK
        head = f"{name:<12}{state:<7}{time.monotonic() - start:4.0f} s  "
        summary.append(head + text.replace("\n", "\n" + " " * len(head)))
        print(summary[-1], file=sys.stderr)
        (args.out / "summary.txt").write_text("\n".join(summary) + "\n")  # now, in case the script is cut off
    print("\nearsweep gpu_check" + " (a small rehearsal)" * args.small, *summary, sep="\n")
    sys.exit(not passed)


if __name__ == "__main__":
    main()

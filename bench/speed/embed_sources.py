"""Time `embed --model` on a CPU against a plain script, from a folder, a tar, a zip and S3. Prints JSON.

All are whole commands. The S3 server is moto's, on loopback. Exits with 1 if `embed` is slower from any
source, or if its templates differ by more than 0.001.
"""

import argparse
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import numpy as np
from moto.server import ThreadedMotoServer


def timed(out: Path, *arguments: object) -> tuple[float, dict[str, np.ndarray]]:
    """Run a Python program, and return its seconds and its templates by path."""
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, (*arguments, "--out", out))], check=True, capture_output=True)
    seconds, saved = time.perf_counter() - start, np.load(out)
    return seconds, dict(zip(saved["paths"].tolist(), saved["templates"], strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="one folder per subject")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    args = parser.parse_args()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy")
    os.environ["AWS_ENDPOINT_URL"] = "http://{}:{}".format(*server.get_host_and_port())
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with tempfile.TemporaryDirectory() as scratch:
        sources = {kind: shutil.make_archive(f"{scratch}/set", kind, args.data) for kind in ("tar", "zip")}
        store = fsspec.filesystem("s3")
        store.mkdir("ears")
        store.put_file(sources["tar"], "ears/set.tar")
        sources = {"folder": args.data, **sources, "s3": "s3://ears/set.tar"}
        script = Path(__file__).with_name("_plain_embed.py")
        plain, expected = timed(Path(scratch, "plain.npz"), script, args.data, "--model", args.model)
        found = {}
        for kind, data in sources.items():
            job = "-m", "earsweep", "embed", data, "--model", args.model, "--device", "cpu"
            seconds, ours = timed(Path(scratch, f"{kind}.npz"), *job)
            gap = max(float(np.abs(ours[path] - template).max()) for path, template in expected.items())
            found[kind] = {"seconds": seconds, "speed_up": plain / seconds, "largest_difference": gap}
    server.stop()
    print(json.dumps({"images": len(expected), "plain_seconds": plain, **found}, indent=1))
    sys.exit(any(each["speed_up"] < 1 or each["largest_difference"] > 1e-3 for each in found.values()))


if __name__ == "__main__":
    main()

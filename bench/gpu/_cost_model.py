"""A model of a sweep on one H100: counts from the real plan, and a time from the rates that are stated here.

No rate was measured with earsweep. Each is an assumption that lies below the card's peak, and no two stages
are taken to overlap. Every wide row is taken to pass the test for int8.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from earsweep.allpairs.plan import Pass, Plan, plan_passes
from earsweep.allpairs.steps import Item
from earsweep.core import tuning
from earsweep.data.pairs import AllPairs
from earsweep.evaluation.metrics import COARSE_HULL
from earsweep.features.capture import DTYPES, TracedNetwork
from earsweep.features.layer import Layer
from earsweep.imaging.pixels import pixel_bytes
from earsweep.scoring.backend import Backend
from earsweep.scoring.comparator import template_dtype
from earsweep.scoring.cosine import Cosine
from earsweep.scoring.grid import GEMM_TILE, waves
from earsweep.scoring.quantiser import SAMPLE
from earsweep_kernels.product import FP32_INNER_BLOCK, INNER_BLOCK

FREE_MEMORY = 84 * 10**9  # of an "80 GB" card, which has 85.5e9 bytes
RATES = {
    "int8 products, FLOP/s": 1100e12,
    "fp16 products, FLOP/s": 600e12,
    "fp32 products, FLOP/s": 40e12,
    "fp16 network, FLOP/s": 300e12,
    "tf32 network, FLOP/s": 150e12,
    "fp32 network, FLOP/s": 25e12,
    "memory, bytes/s": 2e12,
    "tally, scores/s": 10e9,
    "decoding, images/s": 4000,
    "Python per layer and batch, s": 50e-6,
    "one host wait, s": 1e-3,
    "starting and the report, s": 12,
}
TALLY_BYTES = 28  # per score: 8 to divide, 16 for the ranks and 4 to count
FIXED_WAITS = 9  # the ops' self-checks, the choice of a decoder, and the stopwatch


def _network_bytes(layers: Sequence[Layer], stretch: Pass, itemsize: int, size: int) -> tuple[int, int]:
    """Per image: each layer is written once and read once, and a sum reads one more. Also the layers run."""
    first = stretch.start.tensor if stretch.start else -1
    run = [layer for layer in layers if first < layer.tensor <= stretch.end.tensor]
    # A kept block is gathered. Pixels are normalised in fp32, in about ten passes over them.
    entry = 3 * stretch.start.values * itemsize if stretch.start else 10 * 4 * pixel_bytes(1, size)
    return entry + sum((2 + (layer.kind == "Add")) * layer.values * itemsize for layer in run), len(run)


def _host_waits(plan: Plan, model: TracedNetwork, protocol: AllPairs) -> dict[str, int]:
    rows, module = sum(len(step.items) for step in plan.steps), model.network.module
    wide = (
        len(chain) * step.column_passes * len(step.groups)
        for step in plan.steps
        for chain in step.chains
        if template_dtype(chain[0].comparator, plan.backend) == torch.float16
    )
    return {
        "choosing the codes": sum(wide) * plan.backend.int8,
        "figures": rows * (1 + (protocol.count(True) > COARSE_HULL)),
        "looking for equal templates": sum(len(step.chains) > 1 for step in plan.steps),
        "moving the weights": len([*module.parameters(), *module.buffers()]),
        "fixed": FIXED_WAITS,
    }


def modelled(
    model: TracedNetwork, subjects: np.ndarray, precision: str, budget: int | None
) -> dict[str, Any]:
    """For all of the model's layers under `channel`, over all pairs of images with these subjects."""
    protocol, images, itemsize = AllPairs(subjects), len(subjects), DTYPES[precision].itemsize
    backend = Backend(torch.device("cuda:0"), torch.float16, int8=tuning.INT8_PRODUCTS)
    layers = [layer for layer in model.layers if layer.listed]
    plan = plan_passes(
        [Item(layer, Cosine.of(layer, "channel")) for layer in layers],
        protocol,
        model.largest,
        budget or int((FREE_MEMORY - pixel_bytes(images, model.size)) * tuning.BUDGET_SHARE.gpu),
        backend,
        lambda: model.block_bytes(precision),
        model.parents,
    )

    moved, flop = (
        dict.fromkeys(("network", "templates", "codes", "products", "tallies"), 0),
        dict[str, float](),
    )
    stretches, layer_calls = list(plan.network_passes(images)), 0
    for stretch in stretches:
        size, count = _network_bytes(layers, stretch, itemsize, model.size)
        moved["network"] += stretch.images * size
        layer_calls += count * -(-stretch.images // plan.batch)
    network_flop = sum(
        s.images * (s.end.operations - (s.start.operations if s.start else 0)) for s in stretches
    )

    pairs, scores = images * (images - 1) // 2, sum(block.area for block in plan.blocks)
    rounds = sum(waves(len(b.rows), len(b.columns), backend.multiprocessors) for b in plan.blocks)
    launched = rounds * backend.multiprocessors * GEMM_TILE[0] * GEMM_TILE[1]  # scores, the idle ones too
    for chain in (chain for step in plan.steps for chain in step.chains):
        width, dtype = chain[0].comparator.width, template_dtype(chain[0].comparator, backend)
        if dtype == torch.float32:
            kind, per_score = "fp32", 8 * -(-width // FP32_INNER_BLOCK)  # a tile is added to in blocks
        else:
            kind, code_size = ("int8", 1) if backend.int8 else ("fp16", 2)
            blocks = -(-width * code_size // plan.code_block)
            # Each block's sums are written, read, and added to the scores, which the first only writes.
            per_score = 16 * blocks - 4 + (code_size == 2) * 8 * (-(-width // INNER_BLOCK) - blocks)
            moved["codes"] += len(chain) * (images + 3 * SAMPLE) * width * (4 + code_size)  # read twice
        flop[kind] = flop.get(kind, 0) + len(chain) * 2 * launched * width
        # A captured layer is read twice at most. A derived one is read, goes through a copy, and is written.
        per_value = 2 * itemsize + dtype.itemsize
        for item in chain[1:]:
            copies = {"BatchNorm2d": 4, "ReLU": dtype.itemsize if item is chain[-1] else 8}[item.layer.kind]
            per_value += 2 * dtype.itemsize + 2 * copies
        moved["templates"] += images * width * per_value
        moved["products"] += len(chain) * scores * per_score
        moved["tallies"] += len(chain) * scores * TALLY_BYTES

    waits, memory = _host_waits(plan, model, protocol), RATES["memory, bytes/s"]
    seconds = {
        "starting and the report": RATES["starting and the report, s"],
        "decoding": images / RATES["decoding, images/s"],
        "network": network_flop / RATES[f"{precision} network, FLOP/s"] + moved["network"] / memory,
        "Python": layer_calls * RATES["Python per layer and batch, s"],
        "templates": moved["templates"] / memory,
        "codes": moved["codes"] / memory,
        "products": sum(n / RATES[f"{kind} products, FLOP/s"] for kind, n in flop.items())
        + moved["products"] / memory,
        "tallies": len(layers) * scores / RATES["tally, scores/s"] + moved["tallies"] / memory,
        "host waits": sum(waits.values()) * RATES["one host wait, s"],
    }
    return {
        "this is": "a model, not a measurement",
        "precision": precision,
        "images": images,
        "rows": len(layers),
        "derived_rows": sum(len(chain) - 1 for step in plan.steps for chain in step.chains),
        "budget": plan.budget,
        "passes": plan.passes,
        "image_runs": sum(stretch.images for stretch in stretches),
        "image_runs_by_depth": round(network_flop / layers[-1].operations),
        "tiles": sum(len(plan.blocks) * step.column_passes * len(step.items) for step in plan.steps),
        "share_of_waves_on_pairs": round(pairs / launched, 3),
        "host_waits": waits | {"total": sum(waits.values())},
        "host_waits_per_row": round(sum(waits.values()) / len(layers), 2),
        "bytes_moved": moved | {"total": sum(moved.values())},
        "rates": RATES,
        "seconds": {
            name: round(time, 1) for name, time in (seconds | {"total": sum(seconds.values())}).items()
        },
    }

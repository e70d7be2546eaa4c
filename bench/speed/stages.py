"""Time each stage against its peers in the same run, and print JSON. A peer that is absent is left out.

The peers need an environment of their own. bob.measure pins NumPy 1 but runs on NumPy 2, so earsweep goes in
second, and pip's complaint can be ignored:

    python -m venv peers && peers/bin/pip install pyeer bob.measure
    peers/bin/pip install . faiss-cpu torchlens
    peers/bin/python bench/speed/stages.py --without pyeer

FAISS is several times slower on a CPU that its own OpenBLAS does not know. Set OPENBLAS_CORETYPE there.
"""

import argparse
import json
import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import product

import numpy as np
import timm
import torch

import earsweep
from earsweep.allpairs.single_row import score_templates
from earsweep.core.device import hardware
from earsweep.core.memory import keep_freed_memory
from earsweep.data.pairs import AllPairs
from earsweep.evaluation.metrics import count_scores
from earsweep.evaluation.roc import roc
from earsweep.features.capture import TracedNetwork
from earsweep.features.models import load_network

CPU = torch.device("cpu")
Work = dict[str, Callable[[], object]]


def extraction() -> Work:
    """Every layer of ResNet-18 for 128 images at 112 px, each batch kept as tensors."""
    pixels = torch.randint(256, (128, 112, 112, 3), dtype=torch.uint8)
    traced, model = TracedNetwork(load_network("resnet18", 112, True)), timm.create_model("resnet18").eval()
    source, layers = traced.source(pixels, CPU, "fp32"), [layer for layer in traced.layers if layer.listed]
    batches = traced.network.normalise(pixels).contiguous().split(32)

    def ours() -> None:
        for rows in np.arange(128).reshape(-1, 32):
            kept: list[torch.Tensor] = []
            source.feed(layers, rows, 0, lambda layer, start, values, kept=kept: kept.append(values.clone()))

    def each(extract: Callable[[torch.Tensor], object]) -> Callable[[], None]:
        def run() -> None:
            for batch in batches:
                extract(batch)

        return run

    from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

    # Otherwise its in-place activations overwrite what the extractor returns.
    for module in model.modules():
        if hasattr(module, "inplace"):
            module.inplace = False
    work = {
        "earsweep": ours,
        "torchvision": each(create_feature_extractor(model, get_graph_node_names(model)[1])),
    }
    if find_spec("torchlens"):
        import torchlens

        log = getattr(torchlens, "trace", None) or torchlens.log_forward_pass
        work["torchlens"] = each(lambda batch: log(model, batch))
    return work


def all_pairs() -> Work:
    """4,096 templates of 8,192 values. earsweep also tallies its scores; FAISS keeps two per row."""
    templates = np.random.default_rng(0).standard_normal((4096, 8192), np.float32) / 90
    work: Work = {"earsweep": lambda: score_templates(templates, AllPairs(np.arange(4096) // 20), CPU)}
    work["numpy"] = lambda: templates @ templates.T
    if find_spec("faiss"):
        import faiss

        work["faiss"] = lambda: faiss.knn(templates, templates, 2, faiss.METRIC_INNER_PRODUCT)
    return work


def eer(count: int) -> Work:
    """EarVN1.0's share of genuine scores, in float64 for all."""
    random = np.random.default_rng(0)
    genuine, impostor = random.normal(1.5, 1, count // 160), random.normal(0, 1, count - count // 160)
    work: Work = {
        "earsweep": lambda: earsweep.eer(genuine, impostor),
        "earsweep, with the AUC and the ROC": lambda: roc(count_scores(genuine, [impostor])).eer,
    }
    if find_spec("bob"):
        from bob import measure

        measure.eer(impostor[:100], genuine[:100])  # it compiles on its first call
        work["bob.measure"] = lambda: measure.eer(impostor, genuine)
    if find_spec("pyeer"):
        from pyeer.eer_stats import calculate_roc, get_eer_values

        work["pyeer"] = lambda: get_eer_values(*calculate_roc(genuine, impostor)[1:])[-1]
    return work


def in_turns(work: Work, repeats: int) -> dict[str, dict[str, object]]:
    """Each one's median time and ratio. Taking turns lets a slow spell of the machine hit all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in work}
    answers = {}
    for _, name in product(range(repeats), work):
        start = time.perf_counter()
        with torch.no_grad():
            answer = work[name]()
        seconds[name].append(time.perf_counter() - start)
        answers[name] = {"eer": answer} if isinstance(answer, float) else {}
    return {
        name: {"seconds": np.median(took), "ratio": np.median(np.divide(took, seconds["earsweep"]))}
        | answers[name]
        for name, took in seconds.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scores", type=int, default=50_000_000)
    parser.add_argument("--without", nargs="*", default=[], help="peers to leave out; pyeer takes minutes")
    parser.add_argument("--plain-malloc", action="store_true", help="as in a Python program, not the command")
    args = parser.parse_args()
    if not args.plain_malloc:
        keep_freed_memory()  # for the peers too
    print(json.dumps({"hardware": hardware(CPU)}))
    for stage, make, repeats in (
        ("extraction", extraction, 9),
        ("all pairs", all_pairs, 5),
        ("eer", lambda: eer(args.scores), 1),
    ):
        work = {name: one for name, one in make().items() if name not in args.without}
        for name, found in in_turns(work, repeats).items():
            print(json.dumps({"stage": stage, "by": name, **found}), flush=True)


if __name__ == "__main__":
    main()

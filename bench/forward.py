"""Would channels-last or `torch.compile` speed up a pass that keeps every layer? Prints JSON lines.

A compiled graph hides its layers from hooks, so the network here returns them all as its outputs.
"""

import argparse
import json
from itertools import product

import timm
import torch
from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

from earsweep.core.device import hardware, use_device
from earsweep.core.memory import keep_freed_memory
from earsweep.core.timing import best_seconds

BATCHES = 8
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def measure(name: str, images: torch.Tensor, layout: str, compiled: bool) -> dict[str, float]:
    model = timm.create_model(name).eval().to(images, memory_format=LAYOUTS[layout])
    for module in model.modules():  # or an activation would overwrite the layer before it
        if hasattr(module, "inplace"):
            module.inplace = False
    extractor = create_feature_extractor(model, get_graph_node_names(model)[1])
    network = torch.compile(extractor) if compiled else extractor
    images = images.contiguous(memory_format=LAYOUTS[layout])

    def run(batches: int = BATCHES) -> None:
        for _ in range(batches):
            network(images)

    with torch.no_grad():
        first = best_seconds(lambda: run(1), images.device, 1)
        speed = BATCHES * len(images) / best_seconds(run, images.device, 5)
    return {"images_per_second": speed, "first_batch_seconds": first}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    keep_freed_memory()
    with use_device(args.device) as device:
        print(json.dumps({"hardware": hardware(device)}))
        dtype = torch.float16 if device.type == "cuda" else torch.float32
        images = torch.randn(args.batch, 3, args.size, args.size, dtype=dtype, device=device)
        for compiled, layout in product((False, True), LAYOUTS):
            found = measure(args.model, images, layout, compiled)
            print(json.dumps({"layout": layout, "compiled": compiled, **found}), flush=True)


if __name__ == "__main__":
    main()

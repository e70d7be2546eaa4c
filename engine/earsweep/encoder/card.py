"""An encoder's card: its size and speed beside its accuracy, as competitions ask for them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from earsweep.alignment import orient
from earsweep.core.errors import EarsweepError
from earsweep.core.size import format_size, height_width, stored_size
from earsweep.core.timing import best_seconds
from earsweep.encoder.graph import EncoderGraph

TIMED_RUNS = 8


@torch.no_grad()
def measure_costs(
    graph: EncoderGraph, orienter: orient.Orienter | None, device: torch.device
) -> dict[str, Any]:
    """Count the parameters in use and one image's operations, and time that image from its resized pixels.

    Operations are those of convolutions and linear maps, where a multiplication and an addition are two.
    """
    graph.to(device)  # a new projection is on the host
    runs = [(branch.truncated, branch.views) for branch in graph.branches]
    runs += [(orienter.truncated, 2)] if orienter else []
    parameters = sum(max(layer.learnables for layer in model.layers) for model, _ in runs)
    operations = sum(views * max(layer.operations for layer in model.layers) for model, views in runs)
    if graph.projection is not None:
        parameters += sum(weights.numel() for weights in graph.projection.parameters())
        operations += 2 * graph.projection.weight.numel()
    sizes = [*graph.sizes, orient.SIZE]
    *pixels, plain = (
        torch.zeros(1, *height_width(size), 3, dtype=torch.uint8, device=device) for size in sizes
    )

    def embed() -> None:
        if orienter:
            orienter(plain)
        graph(*pixels)

    try:
        seconds = best_seconds(embed, device, TIMED_RUNS)
    except (RuntimeError, EarsweepError):  # a model whose `squeeze()` drops a batch axis of 1 runs on pairs
        seconds = best_seconds(partial(graph.encoder(2, device, replay=False), pixels), device, TIMED_RUNS)
    return {"parameters": parameters, "operations": operations, "latency_ms": 1000 * seconds}


def accept_rate_lines(metrics: Mapping[str, Any]) -> dict[str, str]:
    """Put each genuine accept rate of an encoder's `held_out` into words, under its name."""
    lines = {}
    for rate in metrics["accept_rates"]:
        images = "one image" if rate["enrolled"] == 1 else f"{rate['enrolled']} images"
        text = "too few pairs" if rate["gar"] is None else f"{rate['gar']:.1%}"
        if rate["low"] is not None:
            text += f" (95% interval {rate['low']:.1%} to {rate['high']:.1%})"
        lines[f"Genuine accept rate at an FMR of {100 * float(rate['fmr']):g}%, {images} enrolled"] = text
    return lines


def fine_tuning_text(outcome: Mapping[str, Any]) -> str:
    """Say whether fine-tuning helped, from an encoder's `fine_tuning`."""
    aucs = f"on the held-out people: AUC {outcome['auc']:.4f} against {outcome['untrained_auc']:.4f}"
    if outcome["kept"]:
        return f"beat the untrained network {aucs}"
    return f"did not beat the untrained network {aucs}. So this encoder is the untrained network's"


def card_text(record: Mapping[str, Any]) -> str:
    """Write `card.md` from the contents of `encoder.json`."""
    card, metrics, hardware = record["card"], record["held_out"], record["hardware"]
    machine = hardware.get("gpu") or f"{hardware['cpu']}, {hardware['threads']} threads"
    sizes = " and ".join(format_size(stored_size(size)) for size in record["preprocessing"]["sizes"])
    lines = {
        "Input": f"{sizes} px, aligned by {record['preprocessing']['align']}",
        "Template": f"{record['values']:,} values, or {2 * record['values']:,} bytes in fp16",
        "Parameters": f"{card['parameters']:,}",
        "Operations per image": f"{card['operations']:,}",
        "Latency of one image": f"{card['latency_ms']:.3g} ms on {machine}, without decoding",
        "Fitted on": f"{record['images']:,} images of {record['subjects']:,} subjects",
        "Accuracy": "not measured, for lack of people to hold out",
    }
    if not record["subjects"]:
        lines["Fitted on"] = f"{record['images']:,} images, without labels"
        lines["Accuracy"] = "not measured, for lack of labels"
    if metrics:
        pairs = f"{metrics['genuine']:,} genuine and {metrics['impostor']:,} impostor pairs"
        lines["Accuracy"] = (
            f"EER {metrics['eer']:.2%} and AUC {metrics['auc']:.4f}, on {pairs} of {metrics['on']}"
        )
        lines |= accept_rate_lines(metrics)
    if record["fine_tuning"]:
        lines["Fine-tuning"] = fine_tuning_text(record["fine_tuning"])
    table = "".join(f"| {name} | {text} |\n" for name, text in lines.items())
    return f"# Encoder {record['fingerprint']}\n\n| | |\n|---|---|\n{table}"

"""Train the heads of `locate` again.

    python tools/locator/train.py LONDON/neutral_front EarsDetectionPose/train

It replaces `engine/earsweep/locating/heads.safetensors`, unless `--out` names another file.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from labels import Label, Photograph, bounds, read_ears, read_london
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional
from views import Views

from earsweep.core.device import has_bfloat16, use_device
from earsweep.locating.backbone import PATCH, Backbone
from earsweep.locating.heads import FILE, KINDS, LOGIT, SIDE, DetectionHead, H, Heads, W, X, Y

WHOLE_VIEWS, CLOSE_UPS, CONTENT_VIEWS = 2800, 10400, 6400
EPOCHS, LEARNING_RATE, TOKENS_PER_STEP = 24, 2e-3, 4608
SHARE, IS_KNOWN = 6, 7  # two more channels of a target: a token's share of its box's loss, and a mask


def targets(labels: Sequence[Label], size: int) -> Tensor:
    """Return the [kinds, 8, N, N] targets of a view. In place of the logit is a Gaussian around each box."""
    count = size // PATCH
    x, y = np.meshgrid(*[(np.arange(count) + 0.5) / count] * 2)
    wanted = np.zeros((len(KINDS), 8, count, count), np.float32)
    wanted[:, [W, H, IS_KNOWN]] = 1
    for label in labels:
        whole, own = bounds(label.outline) / size, wanted[label.kind]
        box = whole.clip(0, 1)
        (across, down), (width, height) = (box[:2] + box[2:]) / 2, box[2:] - box[:2]
        if not label.is_exact or width * height < 0.6 * np.prod(whole[2:] - whole[:2]):
            near = (abs(x - across) < (width + 1 / count) / 2) & (abs(y - down) < (height + 1 / count) / 2)
            own[IS_KNOWN, near & (width * height > 0)] = 0
            continue
        spread = np.maximum([width / 5, height / 5], 0.5 / count)
        heat = np.exp(-(((x - across) / spread[0]) ** 2 + ((y - down) / spread[1]) ** 2) / 2)
        heat /= heat.max()
        share = heat * (heat > 0.25)
        box = whole if label.kind else box  # an eye at the edge keeps its centre and radius
        values = heat, *(box[:2] + box[2:]) / 2, *(box[2:] - box[:2]), label.side, share / share.sum()
        own[:IS_KNOWN] = np.where(heat > own[LOGIT], np.broadcast_arrays(*values), own[:IS_KNOWN])
    return torch.from_numpy(wanted)


def detection_loss(found: Tensor, wanted: Tensor) -> Tensor:
    """Quality focal loss of the heat map, L1 of the box relative to its size, and cross-entropy of sides."""
    found, wanted = found.movedim(2, 0), wanted.movedim(2, 0)
    heat = functional.binary_cross_entropy_with_logits(found[LOGIT], wanted[LOGIT], reduction="none")
    heat = heat * (found[LOGIT].sigmoid() - wanted[LOGIT]).square() * wanted[IS_KNOWN]
    centre = (found[X : Y + 1] - wanted[X : Y + 1]).abs() / wanted[W : H + 1].clamp(min=1 / found.shape[-1])
    extent = (found[W : H + 1] / wanted[W : H + 1]).log().abs()
    side = functional.softplus(-found[SIDE] * wanted[SIDE]) * wanted[SIDE].abs()
    box = ((4 * centre.sum(0) + 2 * extent.sum(0) + 0.3 * side) * wanted[SHARE]).sum()
    return (heat.sum() + box) / len(heat)


def features(
    view: Callable[[], Photograph], count: int, backbone: Backbone, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the [count, N, N, C] tokens of random views in bf16 on the host, and their targets."""
    tokens, wanted = torch.empty(0), []
    for start in range(0, count, 8):
        views = [view() for _ in range(8)]
        found = backbone(torch.tensor(np.stack([each.pixels for each in views]), device=device)).movedim(1, 3)
        tokens = tokens if start else torch.empty(count, *found.shape[1:], dtype=torch.bfloat16)
        tokens[start : start + 8] = found
        wanted += [targets(each.labels, len(each.pixels)) for each in views]
    return tokens, torch.stack(wanted)


def fit_head(head: DetectionHead, tokens: Tensor, wanted: Tensor, device: torch.device) -> None:
    batch = TOKENS_PER_STEP // tokens.shape[1] ** 2
    head.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(head.parameters(), LEARNING_RATE, weight_decay=0.1, fused=True)
    steps = EPOCHS * -(-len(tokens) // batch)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, steps, pct_start=0.1)
    for epoch in range(EPOCHS):
        losses = []
        for rows in torch.randperm(len(tokens)).split(batch):
            kept = torch.rand(len(rows), 1, 1, tokens.shape[3]) > 0.1  # dropout of whole channels
            inputs = (tokens[rows] * (kept / 0.9).bfloat16()).to(device).movedim(3, 1)
            # Inside `use_device` this block is not the outermost, so a cache of cast weights would go stale.
            with torch.autocast(device.type, torch.bfloat16, has_bfloat16(device), cache_enabled=False):
                found = head(inputs if has_bfloat16(device) else inputs.float())
            losses.append(detection_loss(found, wanted[rows].to(device)))
            optimiser.zero_grad()
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), 5)
            optimiser.step()
            schedule.step()
        print(f"Epoch {epoch + 1}: loss {torch.stack(losses).mean():.3f}", flush=True)


def fit_classifier(heads: Heads, views: Views, backbone: Backbone, device: torch.device) -> None:
    images, labels = zip(*(views.content() for _ in range(CONTENT_VIEWS)), strict=True)
    batches = torch.tensor(np.stack(images)).split(32)
    pooled = torch.cat([backbone.pooled(batch.to(device)).cpu() for batch in batches])
    fitted = LogisticRegression(C=0.01, max_iter=1000).fit(pooled.numpy(), labels)
    weights = {"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)}
    heads.content.load_state_dict(weights)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the heads of `locate` again.")
    parser.add_argument(
        "london", type=Path, help="the London Set's neutral photographs, with their .tem files"
    )
    parser.add_argument("ears", type=Path, help="EarsDetectionPose's training folder, with images and labels")
    parser.add_argument("--out", type=Path, default=FILE)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    with use_device(arguments.device) as device:
        torch.manual_seed(0)
        ears, eyes = read_ears(arguments.ears, device), read_london(arguments.london)
        views, backbone, heads = Views(ears, eyes, np.random.default_rng(0)), Backbone(device), Heads()
        fit_head(heads.whole, *features(views.whole, WHOLE_VIEWS, backbone, device), device)
        fit_head(heads.close_up, *features(views.close_up, CLOSE_UPS, backbone, device), device)
        fit_classifier(heads, views, backbone, device)
    heads.save(arguments.out)


if __name__ == "__main__":
    main()

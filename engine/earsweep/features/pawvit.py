"""The networks that `train` makes, and those that insightface's `arcface_torch` made.

Each ends in a layer named `embedding`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from timm.layers import PatchEmbed
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from earsweep.core.size import Size, height_width, stored_size

SIZE, PATCH, HEADS, EMBEDDING = 112, 28, 8, 512
VARIANTS = {  # width, depth, drop-path
    "vit-t": (256, 12, 0.1),
    "vit-s": (512, 12, 0.1),
    "vit-b": (512, 24, 0.1),
    "vit-l": (768, 24, 0.05),
}


class Vit(nn.Module):
    """A vision transformer without a class token. Its head reads all tokens, concatenated."""

    def __init__(
        self,
        width: int,
        depth: int,
        drop_path: float = 0,
        size: Size = SIZE,
        patch: int = PATCH,
        embedding: int = EMBEDDING,
        stride: int | None = None,  # of overlapping patches
    ) -> None:
        super().__init__()
        stride = stride or patch
        sides = height_width(stored_size(size))
        tokens = prod((side - patch) // stride + 1 for side in sides)
        self.patch_embed = PatchEmbed(sides, patch, 3, width)
        self.patch_embed.proj.stride = (stride, stride)
        self.pos_embed = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, tokens, width), std=0.02))
        block = partial(Block, width, HEADS, qkv_bias=False, act_layer=nn.ReLU6, norm_layer=nn.LayerNorm)
        rates = [drop_path * k / max(1, depth - 1) for k in range(depth)]
        self.blocks = nn.Sequential(*(block(drop_path=rate) for rate in rates))
        self.norm = nn.LayerNorm(width)
        self.feature = nn.Sequential(
            nn.Linear(tokens * width, width, bias=False),
            nn.BatchNorm1d(width, eps=2e-5),
            nn.Linear(width, embedding, bias=False),
        )
        self.embedding = nn.BatchNorm1d(embedding, eps=2e-5)
        for linear in (part for part in self.modules() if isinstance(part, nn.Linear)):
            nn.init.trunc_normal_(linear.weight, std=0.02)
            if linear.bias is not None:
                nn.init.zeros_(linear.bias)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.norm(self.blocks(self.patch_embed(images) + self.pos_embed))
        return self.embedding(self.feature(tokens.flatten(1)))


class _Residual(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(before)
        self.conv1 = nn.Conv2d(before, after, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        self.prelu = nn.PReLU(after)
        self.conv2 = nn.Conv2d(after, after, 3, stride, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(after)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)])

    def forward(self, values: Tensor) -> Tensor:
        residual = self.bn3(self.conv2(self.prelu(self.bn2(self.conv1(self.bn1(values))))))
        return residual + self.downsample(values)


def _stage(width: int, count: int) -> nn.Sequential:
    first = _Residual(max(64, width // 2), width, 2)
    return nn.Sequential(first, *(_Residual(width, width, 1) for _ in range(count - 1)))


class IResNet(nn.Module):
    """The improved ResNet of ArcFace, for 112 x 112 images."""

    def __init__(self, blocks: Sequence[int], embedding: int = EMBEDDING) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.prelu = nn.PReLU(64)
        stages = zip((64, 128, 256, 512), blocks, strict=True)
        self.layer1, self.layer2, self.layer3, self.layer4 = (_stage(width, count) for width, count in stages)
        self.bn2 = nn.BatchNorm2d(512)
        self.fc = nn.Linear(512 * (SIZE // 16) ** 2, embedding)
        self.embedding = nn.BatchNorm1d(embedding)

    def forward(self, images: Tensor) -> Tensor:
        values = self.layer4(self.layer3(self.layer2(self.layer1(self.prelu(self.bn1(self.conv1(images)))))))
        return self.embedding(self.fc(self.bn2(values).flatten(1)))


def pooled(output: Any) -> Tensor:
    """Pool a backbone's output to [B, channels]. transformers gives tokens or maps, and timm a vector."""
    values = output if isinstance(output, Tensor) else output[0]
    return values if values.ndim == 2 else values.mean(1) if values.ndim == 3 else values.mean((2, 3))


class Embedder(nn.Module):
    """A pretrained backbone with an embedding head."""

    def __init__(self, backbone: nn.Module, width: int, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.backbone = backbone
        self._arguments = arguments
        if hasattr(backbone, "reset_classifier"):
            backbone.reset_classifier(0)  # type: ignore[operator]
        self.project = nn.Linear(width, EMBEDDING, bias=False)
        self.embedding = nn.BatchNorm1d(EMBEDDING)

    def forward(self, images: Tensor) -> Tensor:
        return self.embedding(self.project(pooled(self.backbone(images, **self._arguments))))

"""The frozen backbone of `locate`: DINOv2-small, run by timm so that it needs no extra."""

import timm
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from earsweep.core.device import fastest_float, move_module
from earsweep.features.hub import unavailable
from earsweep.features.network import IMAGENET_MEAN, IMAGENET_STD, Network

REPO = "facebook/dinov2-small"
PATCH, WIDTH = 14, 384
BLOCKS = (5, 8, 11)  # whose tokens the heads read, counted from 0

# timm's name of a tensor -> the repository's
_NAMES = {
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "blocks": "encoder.layer",
    "attn.proj": "attention.output.dense",
    "ls1.gamma": "layer_scale1.lambda1",
    "ls2.gamma": "layer_scale2.lambda1",
    "norm.": "layernorm.",
}


def _pretrained_weights(names: list[str]) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download

    def tensor(name: str) -> Tensor:
        for ours, theirs in _NAMES.items():
            name = name.replace(ours, theirs)
        if "attn.qkv" not in name:
            return stored[name]
        parts = (f"attention.attention.{part}" for part in ("query", "key", "value"))
        return torch.cat([stored[name.replace("attn.qkv", part)] for part in parts])

    try:
        stored = load_file(hf_hub_download(REPO, "model.safetensors"))
        return {name: tensor(name) for name in names}
    except Exception as error:  # the hub's client raises many kinds
        raise unavailable(REPO, error) from error


class Backbone(nn.Module):
    """Turns [B, S, S, 3] pixels in 0..255 into tokens. It runs in 16 bits where the hardware has them."""

    def __init__(self, device: torch.device, random_weights: bool = False) -> None:
        super().__init__()
        with torch.random.fork_rng([]), torch.device("cpu" if random_weights else "meta"):
            torch.default_generator.manual_seed(0)
            self.vit = timm.create_model("vit_small_patch14_dinov2", dynamic_img_size=True)
        if not random_weights:
            self.vit.load_state_dict(_pretrained_weights([*self.vit.state_dict()]), assign=True)
        self._network = Network(REPO, self.vit, PATCH, IMAGENET_MEAN, IMAGENET_STD)
        self._dtype = fastest_float(device)
        move_module(self.eval().requires_grad_(False).to(self._dtype), device)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the patch tokens of `BLOCKS` side by side, as [B, 3 WIDTH, S / PATCH, S / PATCH]."""
        images = self._network.normalise(pixels).to(self._dtype)
        maps = self.vit.forward_intermediates(  # type: ignore[operator]
            images, BLOCKS, norm=True, output_fmt="NLC", intermediates_only=True
        )
        return torch.cat(maps, 2).unflatten(1, (pixels.shape[1] // PATCH, -1)).permute(0, 3, 1, 2)

    def pooled(self, pixels: Tensor) -> Tensor:
        """Return the last block's class token and mean patch token, as [B, 2 WIDTH] fp32."""
        images = self._network.normalise(pixels).to(self._dtype)
        tokens = self.vit.forward_features(images).float()  # type: ignore[operator]
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)

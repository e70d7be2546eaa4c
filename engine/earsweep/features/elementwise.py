"""Layers that are elementwise functions of the layer before them: batch norms and activation functions."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Hardswish)

# Takes activations as two factors that broadcast, in any arrangement, and their channel axis.
Elementwise = Callable[[Tensor, Tensor, int], Tensor]


@dataclass(frozen=True)
class Derivation:
    """How to compute a layer from the tensor that its module takes in."""

    parent: int  # a `Layer.tensor`
    module: nn.Module

    def function(self, up_to_scale: bool = False) -> Elementwise:
        """Return the module as an `Elementwise`, with its current weights and on their device.

        The second factor is fp32 and not negative. With `up_to_scale` the result may omit that factor, which
        saves a ReLU most of its memory traffic.
        """
        module = self.module
        if up_to_scale and type(module) is nn.ReLU:
            return lambda values, factors, _: values.relu()
        if not isinstance(module, nn.BatchNorm2d):
            return lambda values, factors, _: module.forward(values * factors)
        assert module.running_mean is not None and module.running_var is not None
        scale = module.weight.float() * (module.running_var.float() + module.eps).rsqrt()
        shift = module.bias.float() - module.running_mean.float() * scale

        def batch_norm(values: Tensor, factors: Tensor, channel_axis: int) -> Tensor:
            shape = (-1, *[1] * (values.ndim - channel_axis - 1))
            return torch.addcmul(shift.view(shape), values, factors * scale.view(shape))

        return batch_norm

    def reproduces(self, output: Tensor, before: Tensor) -> bool:
        """Return whether `function` reproduces the module's output. A subclass or a hook may do more."""
        found = self.function()(before, before.new_ones(()), 1)
        return found.shape == output.shape and torch.allclose(found, output, rtol=1e-4, atol=1e-4)


def may_be_elementwise(module: nn.Module) -> bool:
    """Return whether the module's type is elementwise. `Derivation.reproduces` confirms it on data."""
    if isinstance(module, nn.BatchNorm2d):
        return module.affine and module.track_running_stats
    # timm and transformers have GELU classes of their own.
    return isinstance(module, _ACTIVATIONS) or type(module).__name__ in ("GELU", "GELUActivation")

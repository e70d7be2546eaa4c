"""Start a forward pass in the middle of a network, from a block's output that an earlier pass cached.

Every module that finishes before the block is patched to return NaN, and the block to return the cached
output. A later module that depended on a skipped one would give NaN, so each cache point is checked first.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from earsweep.core.size import Size, height_width
from earsweep.features.layer import Layer
from earsweep.features.network import Network

_BlockOutputs = dict[nn.Module, tuple[Tensor, list[Tensor]]]  # block -> its output, and the later checksums


@dataclass(frozen=True)
class _Shape:
    per_image: int  # entries of the first axis per image
    rest: tuple[int, ...]


@dataclass(frozen=True)
class ActivationCache:
    """A cache point: a block that a pass can start from, and the modules that it then skips."""

    layer: Layer  # the block's output
    block: nn.Module
    skipped: Mapping[nn.Module, Any]  # module -> the shapes of its outputs

    @contextmanager
    def patched(self, cached: Tensor, size: Size) -> Iterator[Tensor]:
        """Patch the skipped modules, and yield the placeholder to pass in as the images."""

        def placeholder(shape: _Shape) -> Tensor:
            return cached.new_full((), torch.nan).expand(shape.per_image * len(cached), *shape.rest)

        def forward(module: nn.Module, *_: Any, **__: Any) -> Any:
            if module is self.block:
                return cached
            return tree_map_only(_Shape, placeholder, self.skipped[module])

        with ExitStack() as patches:
            for module in self.skipped:
                vars(module)["forward"] = partial(forward, module)
                patches.callback(vars(module).pop, "forward")
            yield placeholder(_Shape(1, (3, *height_width(size))))


def _run_hooked(network: Network, images: Tensor, hook: Callable[..., None]) -> None:
    """Run one forward pass with a forward hook on every module."""
    with ExitStack() as hooks:
        for module in network.module.modules():
            hooks.enter_context(module.register_forward_hook(hook))
        network.module(images, **network.arguments)


def _finishing_order(network: Network, images: Tensor) -> list[tuple[nn.Module, Any]]:
    """Return the modules in the order that their calls return, with their output shapes."""
    finished: list[tuple[nn.Module, Any]] = []

    def shape(tensor: Tensor) -> _Shape:
        return _Shape(len(tensor) // len(images) if tensor.ndim else 0, tuple(tensor.shape[1:]))

    def note(module: nn.Module, _: Any, result: Any) -> None:
        finished.append((module, tree_map_only(Tensor, shape, result)))

    _run_hooked(network, images, note)
    return finished


@torch.no_grad()
def find_cache_points(network: Network, layers: Sequence[Layer]) -> list[ActivationCache]:
    """Find the blocks of a `Sequential` or `ModuleList` whose output is all that later layers need."""
    root = network.module
    noise = torch.randn(2, 3, *height_width(network.size), generator=torch.Generator().manual_seed(0))
    images = noise.to(next(root.parameters(), torch.empty(0)))
    order = _finishing_order(network, images)
    named = {layer.name: layer for layer in layers}
    last = {module: position for position, (module, _) in enumerate(order)}
    calls = [module for module, _ in order]
    found = []
    for path, block in root.named_modules():
        listed = isinstance(root.get_submodule(path.rpartition(".")[0]), nn.Sequential | nn.ModuleList)
        has_children = next(block.children(), None) is not None
        if not (listed and has_children and path in named and calls.count(block) == 1):
            continue
        skipped = dict(order[: last[block] + 1])
        skippable = all(last[module] <= last[block] and "forward" not in vars(module) for module in skipped)
        if skippable and skipped[block] == _Shape(1, named[path].shape):
            found.append(ActivationCache(named[path], block, skipped))
    full = _block_outputs(network, images, {point.block for point in found})
    return [point for point in found if _is_equivalent(network, point, full)]


def _block_outputs(network: Network, images: Tensor, blocks: set[nn.Module]) -> _BlockOutputs:
    """Run one pass. Return each block's output, with a checksum of every module's output after it."""
    found: _BlockOutputs = {}

    def note(module: nn.Module, _: Any, result: Any) -> None:
        if isinstance(result, Tensor):
            checksum = result.abs().sum(dtype=torch.float64)
            for _, checksums in found.values():
                checksums.append(checksum)
        if module in blocks:
            found[module] = result.clone(), []

    _run_hooked(network, images, note)
    return found


def _is_equivalent(network: Network, point: ActivationCache, full: _BlockOutputs) -> bool:
    """Return whether every later module gives the same output from the cache point as in a full pass."""
    try:
        output, checksums = full[point.block]
        with point.patched(output, network.size) as images:
            _, resumed = _block_outputs(network, images, {point.block})[point.block]
        return torch.allclose(torch.stack(resumed), torch.stack(checksums), rtol=1e-5)
    except Exception:  # the model needs more from a skipped output than its shape
        return False

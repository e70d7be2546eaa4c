"""Start a forward pass in the middle of a network, from a block's output that an earlier pass cached.

Every module that finishes before the block is patched to return NaN, and the block to return the cached
output. A later module that depended on a skipped one would give NaN, so each cache point is checked first.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from earsweep.core.size import Size, as_size, height_width
from earsweep.features.layer import Layer

Arguments = Mapping[str, Any]  # keywords of the network's `forward`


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


def _run_hooked(root: nn.Module, hook: Callable[..., None], images: Tensor, arguments: Arguments) -> None:
    """Run one forward pass with a forward hook on every module."""
    with ExitStack() as hooks:
        for module in root.modules():
            hooks.enter_context(module.register_forward_hook(hook))
        root(images, **arguments)


def _finishing_order(root: nn.Module, images: Tensor, arguments: Arguments) -> list[tuple[nn.Module, Any]]:
    """Return the modules in the order that their calls return, with their output shapes."""
    finished: list[tuple[nn.Module, Any]] = []

    def shape(tensor: Tensor) -> _Shape:
        return _Shape(len(tensor) // len(images) if tensor.ndim else 0, tuple(tensor.shape[1:]))

    def note(module: nn.Module, _: Any, result: Any) -> None:
        finished.append((module, tree_map_only(Tensor, shape, result)))

    _run_hooked(root, note, images, arguments)
    return finished


@torch.no_grad()
def find_cache_points(
    root: nn.Module, layers: Sequence[Layer], images: Tensor, arguments: Arguments
) -> list[ActivationCache]:
    """Find the blocks of a `Sequential` or `ModuleList` whose output is all that later layers need."""
    order = _finishing_order(root, images, arguments)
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
    full = _Outputs(root, {point.block for point in found})
    _run_hooked(root, full.note, images, arguments)
    size = as_size(*images.shape[2:])
    return [point for point in found if _is_equivalent(point, full, size, arguments)]


class _Outputs:
    """A checksum of each module's output in one forward pass, and the outputs of some blocks."""

    def __init__(self, root: nn.Module, blocks: Container[nn.Module]) -> None:
        self.root = root
        self._blocks = blocks
        self.outputs: dict[nn.Module, Tensor] = {}
        self._sums: list[Tensor] = []
        self._ends: dict[nn.Module, int] = {}

    def note(self, module: nn.Module, _: Any, result: Any) -> None:
        if isinstance(result, Tensor):
            self._sums.append(result.abs().sum(dtype=torch.float64))
        if module in self._blocks:
            self.outputs[module] = result.clone()
            self._ends[module] = len(self._sums)

    def sums_after(self, block: nn.Module) -> Tensor:
        return torch.stack(self._sums[self._ends[block] :])


def _is_equivalent(point: ActivationCache, full: _Outputs, size: Size, arguments: Arguments) -> bool:
    """Return whether every later module gives the same output from the cache point as in a full pass."""
    resumed = _Outputs(full.root, {point.block})
    try:
        with point.patched(full.outputs[point.block], size) as images:
            _run_hooked(full.root, resumed.note, images, arguments)
        return torch.allclose(resumed.sums_after(point.block), full.sums_after(point.block), rtol=1e-5)
    except Exception:  # the model needs more from a skipped output than its shape
        return False

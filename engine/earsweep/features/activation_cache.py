"""Start a pass in the middle of a network, from a block's output that an earlier pass kept.

Every module that has finished by then is replaced by one that returns NaN, and the block by one that returns
what was kept. If anything later still depended on them, NaN would show, so that is checked first.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from earsweep.features.layer import Layer


@dataclass(frozen=True)
class _Shape:
    per_image: int  # entries of the first axis
    rest: tuple[int, ...]


@dataclass(frozen=True)
class ActivationCache:
    layer: Layer  # the block's output
    block: nn.Module
    skipped: Mapping[nn.Module, Any]  # each with the shapes of what it returns

    @contextmanager
    def taken(self, kept: Tensor, size: int) -> Iterator[Tensor]:
        """Yields what stands in for the images."""

        def nothing(shape: _Shape) -> Tensor:
            return kept.new_full((), torch.nan).expand(shape.per_image * len(kept), *shape.rest)

        def forward(module: nn.Module, *_: Any, **__: Any) -> Any:
            return kept if module is self.block else tree_map_only(_Shape, nothing, self.skipped[module])

        with ExitStack() as patches:
            for module in self.skipped:
                vars(module)["forward"] = partial(forward, module)
                patches.callback(vars(module).pop, "forward")
            yield nothing(_Shape(1, (3, size, size)))


def _finishing_order(
    root: nn.Module, images: Tensor, arguments: Mapping[str, Any]
) -> list[tuple[nn.Module, Any]]:
    finished: list[tuple[nn.Module, Any]] = []

    def note(module: nn.Module, _: Any, result: Any) -> None:
        def shape(tensor: Tensor) -> _Shape:
            return _Shape(len(tensor) // len(images) if tensor.ndim else 0, tuple(tensor.shape[1:]))

        finished.append((module, tree_map_only(Tensor, shape, result)))

    with ExitStack() as hooks:
        for module in root.modules():
            hooks.enter_context(module.register_forward_hook(note))
        root(images, **arguments)
    return finished


@torch.no_grad()
def find_cache_points(
    root: nn.Module, layers: Sequence[Layer], images: Tensor, arguments: Mapping[str, Any]
) -> list[ActivationCache]:
    """The blocks of lists and sequences whose output is all that the rest of the network needs."""
    order, named = _finishing_order(root, images, arguments), {layer.name: layer for layer in layers}
    last = {module: place for place, (module, _) in enumerate(order)}
    calls, found = [module for module, _ in order], []
    for path, block in root.named_modules():
        listed = isinstance(root.get_submodule(path.rpartition(".")[0]), nn.Sequential | nn.ModuleList)
        if not (
            listed and path in named and calls.count(block) == 1 and next(block.children(), None) is not None
        ):
            continue
        skipped = dict(order[: last[block] + 1])
        shape = skipped[block]
        alone = all(last[module] <= last[block] and "forward" not in vars(module) for module in skipped)
        if alone and shape == _Shape(1, named[path].shape):
            found.append(ActivationCache(named[path], block, skipped))
    whole = _Outputs(root, {shortcut.block for shortcut in found})
    whole.record(images, arguments)
    return [shortcut for shortcut in found if _is_equivalent(shortcut, whole, images.shape[3], arguments)]


class _Outputs:
    """A checksum of each module's output in one forward pass, and the outputs of some blocks."""

    def __init__(self, root: nn.Module, blocks: Container[nn.Module]) -> None:
        self.root, self._blocks = root, blocks
        self.outputs: dict[nn.Module, Tensor] = {}
        self._sums: list[Tensor] = []
        self._ends: dict[nn.Module, int] = {}

    def record(self, images: Tensor, arguments: Mapping[str, Any]) -> None:
        with ExitStack() as hooks:
            for module in self.root.modules():
                hooks.enter_context(module.register_forward_hook(self._note))
            self.root(images, **arguments)

    def _note(self, module: nn.Module, _: Any, result: Any) -> None:
        if isinstance(result, Tensor):
            self._sums.append(result.abs().sum(dtype=torch.float64))
        if module in self._blocks:
            self.outputs[module], self._ends[module] = result.clone(), len(self._sums)

    def sums_after(self, block: nn.Module) -> Tensor:
        return torch.stack(self._sums[self._ends[block] :])


def _is_equivalent(
    shortcut: ActivationCache, whole: _Outputs, size: int, arguments: Mapping[str, Any]
) -> bool:
    """Whether every later module gives the same with the shortcut as without it."""
    block, short = shortcut.block, _Outputs(whole.root, {shortcut.block})
    try:
        with shortcut.taken(whole.outputs[block], size) as images:
            short.record(images, arguments)
        return torch.allclose(short.sums_after(block), whole.sums_after(block), rtol=1e-5)
    except Exception:  # the model does something with a skipped output that NaN in its shape cannot serve
        return False

"""Follow one forward pass, and report each module's output and each sum as soon as it is computed.

No tensor is stored for later, so in-place operations cannot corrupt a layer.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_SUMS = frozenset({"add", "add_", "__add__", "__iadd__", "__radd__"})


class TracePoint(NamedTuple):
    """A point in the forward pass."""

    path: str  # of the module
    is_sum: bool  # a sum inside the module, or else its output
    occurrence: int


class StopForward(BaseException):
    """Ends the pass early. It is not an `Exception`, so a model's own handlers let it through."""


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested lists, tuples and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


class ForwardTracer(TorchFunctionMode):
    """Calls `visit` at each trace point. Hooks see module outputs; the torch function mode sees sums."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self._root = root
        self._running: list[tuple[str, nn.Module]] = []
        self._seen: Counter[tuple[str, bool]] = Counter()
        self._visiting = False
        self._hooked = False

    def visit(self, point: TracePoint, module: nn.Module, inputs: list[Tensor], output: Tensor) -> None:
        """Called at each trace point. A subclass must implement it."""
        raise NotImplementedError

    def observe(self, operation: str, inputs: list[Tensor], result: Any) -> None:
        """Called after every torch operation of the model."""

    def before(self, module: nn.Module, inputs: Any) -> None:
        """Called as each module starts."""

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Keep the hooks registered, so that the calls of `run` in this block need not register them."""
        with ExitStack() as hooks:
            if not self._hooked:
                for path, module in self._root.named_modules():
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, path)))
                    hooks.enter_context(module.register_forward_hook(self._leave))
                self._hooked = True
                hooks.callback(setattr, self, "_hooked", False)
            yield

    def run(self, images: Tensor, arguments: Mapping[str, Any]) -> None:
        """Run one traced forward pass, until it ends or `StopForward` is raised."""
        self._running.clear()
        self._seen.clear()
        with self.hooked(), suppress(StopForward), self:
            self._root(images, **arguments)

    def _enter(self, path: str, module: nn.Module, inputs: Any) -> None:
        self._running.append((path, module))
        self._outside_model(self.before, module, inputs)

    def _outside_model(self, call: Callable[..., None], *arguments: Any) -> None:
        """Call a subclass's method without tracing the operations that it runs."""
        self._visiting = True
        try:
            call(*arguments)
        finally:
            self._visiting = False

    def _leave(self, module: nn.Module, inputs: Any, result: Any) -> None:
        if (output := next(tensors_in(result), None)) is not None:
            self._reach(False, list(tensors_in(inputs)), output)
        self._running.pop()

    def _reach(self, is_sum: bool, inputs: list[Tensor], output: Tensor) -> None:
        path, module = self._running[-1]
        self._seen[path, is_sum] += 1
        point = TracePoint(path, is_sum, self._seen[path, is_sum])
        self._outside_model(self.visit, point, module, inputs, output)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._visiting or not self._running:
            return result
        operation = getattr(func, "__name__", "")
        inputs = list(tensors_in([args, kwargs]))
        self.observe(operation, inputs, result)
        if operation in _SUMS and len(inputs) >= 2 and inputs[0].shape == inputs[1].shape:
            self._reach(True, inputs[:2], result)
        return result

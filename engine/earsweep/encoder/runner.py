"""The network's stage of the stream: batches of aligned pixels in, templates out."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from earsweep.alignment.base import Aligned
from earsweep.core import tuning
from earsweep.core.device import has_bfloat16, start_copy_to_host, to_host
from earsweep.core.errors import EarsweepError
from earsweep.encoder.graph import EncoderGraph

log = logging.getLogger(__name__)

MIN_COSINE = 0.9999  # with fp32's templates, for a faster precision to be chosen

Encode = Callable[[Sequence[Tensor]], Tensor]  # pixels -> [B, D + 1] templates and their quality


class NotFinite(EarsweepError):
    """The encoder has given NaN or infinite values."""


class Encoded(NamedTuple):
    """The results for a batch's usable rows, on the host."""

    aligned: Aligned
    templates: np.ndarray  # [B, D] fp32
    quality: np.ndarray
    uncertain: np.ndarray  # [B] bool, of the side
    precision: str


class Runner:
    """Runs an encoder's graph on a stream of batches. The host waits for the device once per batch.

    Without a `precision`, the first batch chooses one. `fixed` and `may_halve` are as for `Batched`.
    """

    def __init__(
        self,
        graph: EncoderGraph,
        device: torch.device,
        precision: str | None,
        batch: int,
        fixed: bool,
        may_halve: bool = True,
    ) -> None:
        self.precision = precision
        self._is_automatic = precision is None
        self._graph = graph
        self._device = device
        self._batch = batch
        self._options = {"fixed": fixed, "may_halve": may_halve}
        self._encoders: dict[str, Encode] = {}
        if precision == "tf32" and not tuning.HAS_TF32(device):
            log.warning("TF32 needs a GPU, so the network runs in fp32 here.")

    def _encode(self, precision: str, pixels: Sequence[Tensor]) -> Tensor:
        if precision not in self._encoders:
            graph = self._graph.in_precision(precision)
            self._encoders[precision] = graph.encoder(self._batch, self._device, **self._options)
        return self._encoders[precision](pixels)

    def choose(self, pixels: Sequence[Tensor]) -> str:
        """Return the fastest precision whose templates of these images agree with fp32's."""
        device = self._device
        faster = [name for name in tuning.FAST_PRECISIONS(device) if name == "fp16" or has_bfloat16(device)]
        if not faster:
            return "fp32"

        def templates(name: str) -> Tensor:
            return self._graph.in_precision(name).encoder(self._batch, device, replay=False)(pixels)[:, :-1]

        exact = templates("fp32")
        for name in faster:
            (cosine,) = to_host(torch.cosine_similarity(templates(name), exact).min())
            if cosine >= MIN_COSINE:
                text = "Computing in %s, whose first %d templates agree with fp32's to a cosine of %.6f."
                log.info(text, name, len(exact), cosine)
                return name
        log.info("Computing in fp32, since nothing faster agrees with it to a cosine of %g.", MIN_COSINE)
        return "fp32"

    def _start(self, aligned: Aligned, exact: bool = False) -> Callable[[], Encoded]:
        """Queue a batch's work and its copy to the host. Return a function that waits for the result."""
        if not aligned.pixels:
            none = np.empty(0)
            return lambda: Encoded(aligned, none.reshape(0, self._graph.values), none, none, "")
        values = self._encode("fp32", aligned.pixels) if exact else self.templates(aligned.pixels)
        precision = "fp32" if exact else str(self.precision)
        uncertain = values.new_zeros(len(values)) if aligned.uncertain is None else aligned.uncertain
        copy = start_copy_to_host(torch.cat([values, uncertain[:, None]], 1))

        def finish() -> Encoded:
            found = copy()
            if np.isfinite(found[:, :-2]).all():
                return Encoded(aligned, found[:, :-2], found[:, -2], found[:, -1] > 0, precision)
            if self._is_automatic and precision != "fp32":  # these images overflow, and the first did not
                return self._start(aligned, exact=True)()
            remedy = "Check its model." if precision == "fp32" else "Use --precision fp32."
            raise NotFinite(f"The encoder gives NaN or infinite values in {precision}. {remedy}")

        return finish

    def templates(self, pixels: Sequence[Tensor]) -> Tensor:
        """Return [B, D + 1] templates and their quality, on the device."""
        self.precision = self.precision or self.choose(pixels)
        return self._encode(self.precision, pixels)

    def __call__(self, batches: Iterable[Aligned]) -> Iterator[Encoded]:
        """Yield each batch's results. A GPU already has the next batch while the host waits for one."""
        running: deque[Callable[[], Encoded]] = deque()
        for aligned in batches:
            running.append(self._start(aligned))
            if len(running) > tuning.OVERLAP(self._device):
                yield running.popleft()()
        yield from (finish() for finish in running)

"""The memory of a step's templates, which are captured in a pass or derived from the layer before."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from earsweep.allpairs.cost import Rates
from earsweep.allpairs.plan import Plan
from earsweep.allpairs.steps import Chain, Item, Step, template_bytes
from earsweep.core.batches import map_batches
from earsweep.core.device import allocate, to_device, to_host
from earsweep.core.progress import Advance
from earsweep.core.timing import Stopwatch
from earsweep.features.capture import NetworkSource, one_pass
from earsweep.features.layer import Layer, LayerSource
from earsweep.scoring.backend import Backend
from earsweep.scoring.comparator import template_dtype
from earsweep.scoring.cosine import Cosine, centre
from earsweep.scoring.grid import aligned
from earsweep.scoring.spot_check import SpotCheck
from earsweep.scoring.templates import Templates

ROUNDING = 1e-6  # templates that differ by no more, relatively, count as equal
SAMPLED = 256  # values that tell most unequal templates apart


@dataclass
class TemplateBuffer:
    """Runs the passes of a plan, and stores their templates and the cached block output.

    One allocation serves all steps, since a GPU's memory would fragment and a host's pages would be cold.
    """

    plan: Plan
    source: LayerSource
    checks: Mapping[Item, SpotCheck]
    watch: Stopwatch
    rates: Rates
    advance: Advance

    def __post_init__(self) -> None:
        self._protocol = self.plan.protocol
        self._backend = self.plan.backend
        # A cached block's output lies at the front, where a deeper block's overwrites it batch by batch.
        self._buffer = self._cache = allocate(self.plan.buffer, self._backend.device)
        self._cached: Layer | None = None

    def enter(self, step: Step) -> Tensor:
        """Cache the block output that the step starts from, and return the bytes for its templates."""
        if step.start is not None and step.start != self._cached:
            self._run_pass([], self._protocol.population, lambda *_: None, step.start)
        return self._buffer[step.cache_bytes : step.cache_bytes + step.template_bytes]

    def _run_pass(
        self,
        items: Iterable[Item],
        samples: np.ndarray,
        take: Callable[[Item, int, Tensor, int], None],  # item, batch offset, activations, channel axis
        cache: Layer | None = None,  # a block whose output to cache, if the pass runs all images
    ) -> None:
        """Run the samples through the source once, and give each item's activations to `take`."""
        source = self.source
        population = self._protocol.population
        items_at = defaultdict(list)
        for item in items:
            items_at[item.layer.tensor].append(item)
        layers = [sharing[0].layer for sharing in items_at.values()]
        seconds = self.rates.capture_seconds(layers, self._cached) if layers else 0
        if cache == self._cached or len(samples) < len(population):
            cache = None
        wanted = list(dict.fromkeys([*layers, cache] if cache else layers))
        cache_view: list[Tensor] = []

        def sink(layer: Layer, start: int, activations: Tensor) -> None:
            if layer == cache:
                cache_view[:] = cache_view or [self._cache_like(activations)]
                cache_view[0][start : start + len(activations)] = activations
            for item in items_at[layer.tensor] if layer in layers or layer != cache else ():
                take(item, start, activations, layer.channel_axis)

        def run(rows: range) -> int:
            batch = samples[rows.start : rows.stop]
            if self._cached is None:
                source.feed(wanted, batch, rows.start, sink)
            else:
                assert isinstance(source, NetworkSource)
                cache_rows = np.searchsorted(population, batch)
                source.resume(self._cached, self._cache, cache_rows, wanted, rows.start, sink)
            return len(batch)

        with self.watch.stage("capture"), one_pass(source):
            # A batch that has overwritten the cache cannot be repeated. The runner retries with a new plan.
            for images in map_batches(run, range(len(samples)), self.plan.batch, min_size=self.plan.batch):
                self.advance(seconds * images)
        if cache:
            self._cached, self._cache = cache, cache_view[0]

    def _cache_like(self, batch: Tensor) -> Tensor:
        """View the buffer as [N, *shape] in the batch's memory format, so that no copy has to transpose."""
        # The plan counts on the network's own type, and a sink gets bf16 widened.
        dtype = self.source.dtype if isinstance(self.source, NetworkSource) else batch.dtype
        image = torch.empty_like(batch[0], dtype=dtype)
        count = len(self._protocol.population)
        flat = self._buffer[: count * image.nbytes].view(dtype)
        return flat.as_strided((count, *image.shape), (image.numel(), *image.stride()))

    def _whole(self, item: Item, activations: Tensor, channel_axis: int) -> Tensor:
        """Compute a batch's whole templates in fp32, outside the buffer."""
        columns = range(item.comparator.width)
        out = activations.new_empty(len(activations), len(columns), dtype=torch.float32)
        item.comparator.write_templates(activations, channel_axis, columns, out, self._backend)
        return out

    def means(self, items: Sequence[Item]) -> dict[Item, Tensor]:
        """Run a pass for each item's mean template over all samples, whether or not they are in a pair."""
        zeros = partial(torch.zeros, dtype=torch.float64, device=self._backend.device)
        sums = {item: zeros(item.comparator.width) for item in items}

        def add(item: Item, start: int, activations: Tensor, channel_axis: int) -> None:
            sums[item] += self._whole(item, activations, channel_axis).sum(0)

        self._run_pass(items, self._protocol.population, add)
        return {item: (total / len(self._protocol.population)).float() for item, total in sums.items()}

    def centre(self, templates: Tensor) -> None:
        """Centre the whole templates of all samples in place. Their mean needs no pass of its own."""
        with self.watch.stage("centre"):
            batches = templates.split(self.plan.batch)
            total = templates.new_zeros(templates.shape[1], dtype=torch.float64)
            for batch in batches:
                total += batch.sum(0, dtype=torch.float32)
            mean = (total / len(templates)).float()
            for batch in [templates] if self._backend.centre else batches:  # unfused ops copy each batch
                centre(batch, mean, self._backend)

    def _lay_out(
        self, columns: Mapping[Chain, range], positions: np.ndarray, memory: Tensor
    ) -> dict[Item, Templates]:
        """Divide `memory` among the chains' templates, and zero the columns that pad them."""
        captured = {}
        count = len(positions)
        for chain, span in columns.items():
            sizes = template_bytes(chain, count, len(span), self._backend)
            values, spare, memory = memory.tensor_split([sizes[0], sum(sizes)])
            comparator = chain[0].comparator
            dtype = template_dtype(comparator, self._backend)
            values = values.view(dtype)[: count * aligned(len(span))].view(count, -1)
            values[:, len(span) :].zero_()
            lengths = None
            if len(chain) > 1 and isinstance(comparator, Cosine):
                lengths = spare.view(torch.float32)[: count * comparator.count].view(count, -1)
            captured[chain[0]] = Templates(values, positions, lengths)
        return captured

    def capture(
        self,
        columns: Mapping[Chain, range],
        positions: np.ndarray,
        memory: Tensor,
        means: Mapping[Item, Tensor],
        cache: Layer | None = None,
    ) -> dict[Item, Templates]:
        """Run the images at `positions` once, and store the given columns of each chain's first item."""
        backend = self._backend
        captured = self._lay_out(columns, positions, memory)
        spans = {chain[0]: span for chain, span in columns.items()}
        packers: dict[Item, Backend] = {}

        # Images run in sample order, which is how a store lies on disk; `rows` is where each one belongs.
        rows = np.argsort(self._protocol.order[positions])
        scattered = None if (np.diff(rows) == 1).all() else to_device(rows, backend.device)

        def write(item: Item, start: int, batch: Tensor, axis: int, out: Tensor, *lengths: Tensor) -> None:
            span = spans[item]
            comparator = item.comparator
            if item in means:
                centre(whole := self._whole(item, batch, axis), means[item], backend)
                out.copy_(whole[:, span.start : span.stop])
            elif isinstance(comparator, Cosine):
                if not start and not lengths and len(span) == comparator.width:
                    packers[item] = comparator.fastest(batch, axis, backend)
                packer = packers.get(item, backend)
                comparator.write_templates(batch, axis, span, out, packer, *lengths)
                if start + len(out) == len(positions) and packer.pack is backend.pack:  # columns in order
                    self._check_last(item, batch, axis, span, out)
            else:
                comparator.write_templates(batch, axis, span, out, backend)

        def take(item: Item, start: int, activations: Tensor, channel_axis: int) -> None:
            templates = captured[item]
            batch = slice(start, start + len(activations))
            targets = [templates.values[:, : len(spans[item])]]
            targets += [] if templates.lengths is None else [templates.lengths]
            if scattered is None:
                return write(item, start, activations, channel_axis, *(target[batch] for target in targets))
            outs = [torch.empty_like(target[batch]) for target in targets]
            write(item, start, activations, channel_axis, *outs)
            for target, out in zip(targets, outs, strict=True):
                target.index_copy_(0, scattered[batch], out)

        self._run_pass(captured, self._protocol.order[positions][rows], take, cache)
        return captured

    def _check_last(self, item: Item, activations: Tensor, axis: int, span: range, out: Tensor) -> None:
        """Spot-check a pass's last template, which lies where an index would overflow first."""
        assert isinstance(item.comparator, Cosine)
        if not item.comparator.averages:  # a mean that cancels to noise depends on the order of its sum
            expected = item.comparator.templates(activations[-1:], axis)[0, span.start : span.stop]
            self.checks[item].add_template(out[-1], expected)

    @torch.no_grad()
    def derive(self, chain: Chain, item: Item, templates: Templates) -> None:
        """Turn the templates of the item before `item` in the chain into its own, in place."""
        cosine = item.comparator
        lengths = templates.lengths
        assert isinstance(cosine, Cosine) and isinstance(self.source, NetworkSource) and lengths is not None
        function = self.source.derivations[item.layer.tensor].function(up_to_scale=item == chain[-1])
        span = range(cosine.width)
        values = templates.values[:, : cosine.width]
        with self.watch.stage("capture"):
            for out, own in zip(values.split(self.plan.batch), lengths.split(self.plan.batch), strict=True):
                units, scales, axis = cosine.factors(out, own, chain[0].layer)
                activations = function(units, scales, axis + 1)
                cosine.write_templates(activations, axis, span, out, self._backend, own)
            self._check_last(item, activations, axis, span, out)
        self.advance(self.rates.derive_seconds(item.layer) * len(templates.positions))


def group_equal(captured: Mapping[Item, Templates]) -> list[list[Item]]:
    """Group items with equal templates, such as a pooling layer's and the `spatial-mean` before it."""
    shapes = defaultdict(list)
    for item in captured:
        shapes[item.comparator.width, item.comparator.length].append(item)
    comparable = [item for same in shapes.values() if len(same) > 1 for item in same]
    flat = {item: captured[item].values.view(-1) for item in comparable}
    spread = (values[:: len(values) // SAMPLED | 1].float() for values in flat.values())
    samples = dict(zip(flat, to_host(*spread), strict=True)) if flat else {}

    def equal(a: Item, b: Item) -> bool:
        tolerances = ROUNDING, ROUNDING / 100  # relative and absolute
        if not np.allclose(samples[a], samples[b], *tolerances):
            return False
        parts = zip(flat[a].split(2**24), flat[b].split(2**24), strict=True)
        return bool(torch.stack([ours.isclose(theirs, *tolerances).all() for ours, theirs in parts]).all())

    groups: dict[Item, list[Item]] = {}  # by their first item
    for item in captured:
        firsts = (other for other in shapes[item.comparator.width, item.comparator.length] if other in groups)
        groups.setdefault(next((other for other in firsts if equal(other, item)), item), []).append(item)
    return list(groups.values())

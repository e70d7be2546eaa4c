"""The templates that a step holds: captured in a pass, centred, or derived from the layer before them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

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
from earsweep.scoring.tiles import Templates
from earsweep.sweeping.cost import Rates
from earsweep.sweeping.plan import Plan
from earsweep.sweeping.steps import Chain, Item, Step, template_bytes

ROUNDING = 1e-6  # templates that differ by no more, relatively, count as equal
SAMPLED = 256  # values that tell most unequal templates apart


class TemplateBuffer:
    """One allocation serves all steps, since a GPU's memory would fragment and a host's pages be cold."""

    def __init__(
        self,
        plan: Plan,
        source: LayerSource,
        checks: Mapping[Item, SpotCheck],
        watch: Stopwatch,
        rates: Rates,
        advance: Advance,
    ) -> None:
        self._batch, self._protocol, self._backend = plan.batch, plan.protocol, plan.backend
        self._source = source
        self._checks = checks
        self._watch = watch
        self._rates = rates
        self._advance = advance
        # A cached block's output lies at the front, where a deeper block's overwrites it batch by batch.
        self._buffer = self._cache = allocate(plan.buffer, plan.backend.device)
        self._cached: Layer | None = None

    def enter(self, step: Step) -> Tensor:
        """Cache the block output that the step starts from, and return the bytes for its templates."""
        if step.start is not None and step.start != self._cached:
            self._run_pass([], self._protocol.population, lambda *_: None, step.start)
        return self._buffer[step.kept : step.kept + step.held]

    def _run_pass(
        self,
        items: Iterable[Item],
        samples: np.ndarray,
        take: Callable[
            [Item, int, Tensor, int], None
        ],  # an item, a batch's offset, activations, channel axis
        cache: Layer | None = None,  # a block whose output to cache, if the pass runs all images
    ) -> None:
        source, population = self._source, self._protocol.population
        items_at = defaultdict(list)
        for item in items:
            items_at[item.layer.tensor].append(item)
        layers = [sharing[0].layer for sharing in items_at.values()]
        seconds = self._rates.capture_seconds(layers, self._cached) if layers else 0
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
                source.resume(
                    self._cached, self._cache, np.searchsorted(population, batch), wanted, rows.start, sink
                )
            return len(batch)

        with self._watch.stage("capture"), one_pass(source):
            # A batch that has overwritten the cache cannot be repeated. The runner retries with a new plan.
            for images in map_batches(run, range(len(samples)), self._batch, min_size=self._batch):
                self._advance(seconds * images)
        if cache:
            self._cached, self._cache = cache, cache_view[0]

    def _cache_like(self, batch: Tensor) -> Tensor:
        """[N, *shape] in the buffer, in the batch's memory format, so that no copy has to transpose."""
        image, count = torch.empty_like(batch[0]), len(self._protocol.population)
        flat = self._buffer[: count * image.nbytes].view(batch.dtype)
        return flat.as_strided((count, *image.shape), (image.numel(), *image.stride()))

    def _whole(self, item: Item, activations: Tensor, channel_axis: int) -> Tensor:
        out = activations.new_empty(len(activations), item.comparator.width, dtype=torch.float32)
        item.comparator.write_templates(
            activations, channel_axis, range(item.comparator.width), out, self._backend
        )
        return out

    def means(self, items: Sequence[Item]) -> dict[Item, Tensor]:
        """Each item's mean template over all samples, whether or not they are in a pair."""
        count, device = len(self._protocol.population), self._backend.device
        sums = {
            item: torch.zeros(item.comparator.width, dtype=torch.float64, device=device) for item in items
        }

        def add(item: Item, start: int, activations: Tensor, channel_axis: int) -> None:
            sums[item] += self._whole(item, activations, channel_axis).sum(0)

        self._run_pass(items, self._protocol.population, add)
        return {item: (total / count).float() for item, total in sums.items()}

    def centre(self, templates: Tensor) -> None:
        """Everyone's whole templates are at hand, so their mean takes no pass."""
        with self._watch.stage("centre"):
            batches = templates.split(self._batch)
            total = templates.new_zeros(templates.shape[1], dtype=torch.float64)
            for batch in batches:
                total += batch.sum(0, dtype=torch.float32)
            mean = (total / len(templates)).float()
            for batch in [templates] if self._backend.centre else batches:  # the others need a copy
                centre(batch, mean, self._backend)

    def _laid_out(
        self, columns: Mapping[Chain, range], positions: np.ndarray, memory: Tensor
    ) -> dict[Item, Templates]:
        held, count = {}, len(positions)
        for chain, span in columns.items():
            sizes = template_bytes(chain, count, len(span), self._backend)
            values, lengths, memory = memory.tensor_split([sizes[0], sum(sizes)])
            comparator, stride = chain[0].comparator, aligned(len(span))
            values = values.view(template_dtype(comparator, self._backend))[: count * stride].view(count, -1)
            values[:, len(span) :].zero_()
            held[chain[0]] = Templates(values, positions)
            if len(chain) > 1 and isinstance(comparator, Cosine):
                lengths = lengths.view(torch.float32)[: count * comparator.count].view(count, -1)
                held[chain[0]] = Templates(values, positions, lengths)
        return held

    def capture(
        self,
        columns: Mapping[Chain, range],
        positions: np.ndarray,
        memory: Tensor,
        means: Mapping[Item, Tensor],
        keep: Layer | None = None,
    ) -> dict[Item, Templates]:
        """One pass over the images at `places`, which keeps the given columns of each chain's first item."""
        backend, held = self._backend, self._laid_out(columns, positions, memory)
        spans, packers = {chain[0]: span for chain, span in columns.items()}, dict[Item, Backend]()

        # Images run in sample order, which is how a store lies on disk; `rows` is where each one belongs.
        rows = np.argsort(self._protocol.order[positions])
        scattered = None if (np.diff(rows) == 1).all() else to_device(rows, backend.device)

        def write(
            item: Item, start: int, activations: Tensor, axis: int, out: Tensor, *lengths: Tensor
        ) -> None:
            span, comparator = spans[item], item.comparator
            if item in means:
                centre(whole := self._whole(item, activations, axis), means[item], backend)
                out.copy_(whole[:, span.start : span.stop])
            elif isinstance(comparator, Cosine):
                if not start and not lengths and len(span) == comparator.width:
                    packers[item] = comparator.fastest(activations, axis, backend)
                packer = packers.get(item, backend)
                comparator.write_templates(activations, axis, span, out, packer, *lengths)
                if start + len(out) == len(positions) and packer.pack is backend.pack:  # in the same order
                    self._check_last(item, activations, axis, span, out)
            else:
                comparator.write_templates(activations, axis, span, out, backend)

        def take(item: Item, start: int, activations: Tensor, channel_axis: int) -> None:
            templates, batch = held[item], slice(start, start + len(activations))
            targets = [templates.values[:, : len(spans[item])]]
            targets += [] if templates.lengths is None else [templates.lengths]
            if scattered is None:
                return write(item, start, activations, channel_axis, *(target[batch] for target in targets))
            outs = [torch.empty_like(target[batch]) for target in targets]
            write(item, start, activations, channel_axis, *outs)
            for target, out in zip(targets, outs, strict=True):
                target.index_copy_(0, scattered[batch], out)

        self._run_pass(held, self._protocol.order[positions][rows], take, keep)
        return held

    def _check_last(self, item: Item, activations: Tensor, axis: int, span: range, out: Tensor) -> None:
        """The last template of a pass lies deepest in the buffer, where an index would overflow first."""
        assert isinstance(item.comparator, Cosine)
        if not item.comparator.averages:  # a mean that cancels to noise depends on the order of its sum
            expected = item.comparator.templates(activations[-1:], axis)[0, span.start : span.stop]
            self._checks[item].add_template(out[-1], expected)

    @torch.no_grad()
    def derive(self, chain: Chain, item: Item, templates: Templates) -> None:
        """Turn the templates of the item before `item` in the chain into its own, in place."""
        cosine, source, lengths = item.comparator, self._source, templates.lengths
        assert isinstance(cosine, Cosine) and isinstance(source, NetworkSource) and lengths is not None
        function = source.derivations[item.layer.tensor].function(up_to_scale=item == chain[-1])
        span, values = range(cosine.width), templates.values[:, : cosine.width]
        with self._watch.stage("capture"):
            for out, own in zip(values.split(self._batch), lengths.split(self._batch), strict=True):
                units, scales, axis = cosine.factors(out, own, chain[0].layer)
                activations = function(units, scales, axis + 1)
                cosine.write_templates(activations, axis, span, out, self._backend, own)
            self._check_last(item, activations, axis, span, out)
        self._advance(self._rates.derive_seconds(item.layer) * len(templates.positions))


def group_equal(held: Mapping[Item, Templates]) -> list[list[Item]]:
    """Group items with equal templates, such as a pooling layer's and the `spatial-mean` before it."""
    shapes = defaultdict(list)
    for item in held:
        shapes[item.comparator.width, item.comparator.length].append(item)
    flat = {item: held[item].values.view(-1) for same in shapes.values() if len(same) > 1 for item in same}
    spread = (values[:: len(values) // SAMPLED | 1].float() for values in flat.values())
    samples = dict(zip(flat, to_host(*spread), strict=True)) if flat else {}

    def equal(a: Item, b: Item) -> bool:
        tolerances = ROUNDING, ROUNDING / 100  # relative and absolute
        if not np.allclose(samples[a], samples[b], *tolerances):
            return False
        parts = zip(flat[a].split(2**24), flat[b].split(2**24), strict=True)
        return bool(torch.stack([ours.isclose(theirs, *tolerances).all() for ours, theirs in parts]).all())

    groups: dict[Item, list[Item]] = {}  # by their first item
    for item in held:
        rivals = (other for other in shapes[item.comparator.width, item.comparator.length] if other in groups)
        groups.setdefault(next((other for other in rivals if equal(other, item)), item), []).append(item)
    return list(groups.values())

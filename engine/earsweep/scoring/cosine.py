"""The cosine comparator: under every norm, a score is one inner product."""

from dataclasses import dataclass, replace

from torch import Tensor

from earsweep.core.norms import find_norm
from earsweep.features.layer import Layer
from earsweep.scoring.backend import Backend
from earsweep_kernels.pack import unit_slices

MIN_ACROSS = 4096  # values; a smaller template is not worth compiled code


@dataclass(frozen=True)
class Cosine:
    """A template is `count` unit slices of `length` values, and a score is their mean cosine.

    The mean is taken after the product. Dividing templates by the root of the count would do too, but
    then a vector's slices of exactly 1 or -1 would be rounded, and scores that are equal would differ.
    """

    count: int
    length: int
    norm: str
    centred: bool = False  # then a template is one unit vector: see `centre`

    @classmethod
    def of(cls, layer: Layer, norm: str, centred: bool = False) -> "Cosine":
        count, length = find_norm(norm).shape(layer.channels, layer.values // layer.channels)
        return cls(count, length, norm, centred)

    @property
    def width(self) -> int:
        return self.count * self.length

    def _slices(self, activations: Tensor, channel_axis: int) -> Tensor:  # [B, count, length]
        return find_norm(self.norm).slices(activations, channel_axis)

    def templates(self, activations: Tensor, channel_axis: int) -> Tensor:  # [B, width] fp32
        """Compute whole templates in plain torch, as a reference for the pack kernel."""
        return unit_slices(self._slices(activations, channel_axis)).flatten(1)

    def fastest(self, activations: Tensor, channel_axis: int, backend: Backend) -> Backend:
        """Choose the fastest pack for whole templates. It may reorder columns, which changes no score."""
        interleaved = self.count > 1 and self._slices(activations, channel_axis).stride(2) != 1
        worthwhile = interleaved and self.width >= MIN_ACROSS
        return replace(backend, pack=backend.pack_across) if worthwhile and backend.pack_across else backend

    def write_templates(
        self,
        activations: Tensor,  # [B, *shape]
        channel_axis: int,
        columns: range,  # of the whole template
        out: Tensor,  # [B, len(columns)]
        backend: Backend,
        lengths: Tensor | None = None,  # [B, count] receives the slices' lengths, if all columns are written
    ) -> None:
        """Normalise the activations, and write the given columns of their templates to `out`."""
        first, skip = divmod(columns.start, self.length)
        slices = self._slices(activations, channel_axis)[:, first : -(-columns.stop // self.length)]
        if slices[0].numel() == len(columns):
            backend.pack(slices, out, lengths)
        else:  # the columns cut through a slice, which can only be normalised whole
            whole = out.new_empty(len(out), slices[0].numel())
            backend.pack(slices, whole)
            out.copy_(whole[:, skip : skip + len(columns)])

    @property
    def averages(self) -> bool:
        """Whether the norm averages over positions or channels."""
        return find_norm(self.norm).layout is None

    @property
    def is_reversible(self) -> bool:
        """Whether a template and its slices' lengths give the activations back."""
        return not (self.averages or self.centred)

    def factors(self, templates: Tensor, lengths: Tensor, layer: Layer) -> tuple[Tensor, Tensor, int]:
        """Undo `write_templates`: two views whose product is the activations, and its channel axis."""
        layout = find_norm(self.norm).layout
        if layout == "unchanged":
            spread = lengths.view(-1, *[1] * len(layer.shape))
            return templates.unflatten(1, layer.shape), spread, layer.channel_axis
        slices = templates.unflatten(1, (self.count, self.length))
        return slices, lengths[..., None], int(layout == "channels last")

    def finish(self, sums: Tensor) -> Tensor:
        """Turn inner products over all columns into scores, in place."""
        return sums if self.count == 1 or self.centred else sums.div_(self.count)


def centre(
    templates: Tensor,  # [B, width], whole
    mean: Tensor,  # [width] fp32
    backend: Backend,
) -> None:
    """Subtract the set's mean template and scale to unit length, in place."""
    if backend.centre:
        return backend.centre(templates, mean)
    centred = templates.sub_(mean) if templates.dtype == mean.dtype else templates - mean
    backend.pack(centred[:, None], templates)

"""`earsweep.Encoder`. This module imports nothing heavy, so that `import earsweep` stays quick."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from earsweep.core.caller import caller_independent
from earsweep.core.errors import explained_os_errors

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

    ImageLike: TypeAlias = str | PathLike[str] | Image | NDArray[np.uint8]


class Encoder:
    """An encoder that is loaded once, and then turns images into templates.

    Threads may share it: their calls take turns. A caller's settings of torch and Pillow do not affect it.
    `weights`, `size`, `random_weights`, `layers`, `norms`, `mean` and `std` go with `model`, as for `embed`.

    Args:
        folder: The folder that `fit` wrote. Leave it out to use `model` as it is.
        device: Where to compute: auto, cpu, cuda or cuda:N.
        decoder: Decode with dali or pillow. The default chooses as `embed` does.
        bit_depth: The bits in use in 16-bit images, such as 12.
        model: Any model that `embed --model` takes. With a folder, the Python modules that it was fitted on.
        precision: What the network computes in.
        batch: Images per forward pass, at most. The default suits the device.

    Attributes:
        values: The length D of a template.
        fingerprint: What the template files of `embed` hold as `encoder`.
        thresholds: The score for each FMR, as `fit` measured it. None where it had too few pairs.
    """

    def __init__(
        self,
        folder: str | PathLike[str] | None = None,
        *,
        device: str = "auto",
        decoder: Literal["auto", "dali", "pillow"] = "auto",
        bit_depth: int | None = None,
        model: Any = None,
        precision: Literal["fp32", "tf32", "fp16", "bf16"] = "fp32",
        batch: int | None = None,
        weights: str | PathLike[str] | None = None,
        size: int | str | tuple[int, int] | None = None,
        random_weights: bool = False,
        layers: str | Sequence[str] | None = None,
        norms: str | Sequence[str] | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "folder")}
        with explained_os_errors(folder), caller_independent(fork_rng=True):
            from earsweep.encoder.in_memory import LoadedEncoder

            self._loaded = LoadedEncoder({"encoder": folder, **options})
        record = self._loaded.encoder.record
        self.values: int = record["values"]
        self.fingerprint: str = record["fingerprint"]
        self.thresholds: dict[str, float | None] = record["thresholds"]

    def embed(self, images: ImageLike | Iterable[ImageLike]) -> NDArray[np.float32]:
        """Return the templates that the `embed` command would write. Their inner product is the score.

        Args:
            images: One image or any iterable of them: paths, PIL images, or uint8 arrays of [H, W] grey,
                [H, W, 3] RGB or [H, W, 4] RGBA. Or a batch of such arrays, as one array.

        Returns:
            [N, D] fp32, row for row. One image gives [1, D].

        Raises:
            EarsweepError: If an image cannot be used. None is skipped, so that no row shifts.
        """
        return self._loaded.embed(images)[0]

    def embed_with_quality(
        self, images: ImageLike | Iterable[ImageLike]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """As `embed`, and also return the [N] quality that the `embed` command would write."""
        self._loaded.encoder.require_quality()
        return self._loaded.embed(images)

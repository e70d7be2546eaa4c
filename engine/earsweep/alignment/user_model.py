"""The user's own TorchScript or ONNX model, for masks or landmarks."""

import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from earsweep.core.device import is_out_of_memory
from earsweep.core.errors import EarsweepError, first_line, missing_extra
from earsweep.features.forward_tracer import tensors_in

DEFAULT_SIZE = 256


class UserModel:
    """Runs a model that takes [B, 3, S, S] fp32 RGB. An ONNX file's fixed batch and side are used."""

    def __init__(
        self, file: Path, size: int | None, device: torch.device, levels: tuple[float, float] | None = None
    ) -> None:
        self._black, self._white = (0.0, 1.0) if levels is None else levels
        self.name = str(file)
        self.size = size or DEFAULT_SIZE
        self.batch = 16
        if not file.is_file():
            raise EarsweepError(f"{file}: no such file or folder. Check the path.")
        try:
            self._run = self._onnx(file) if file.suffix.lower() == ".onnx" else self._script(file, device)
        except ModuleNotFoundError as error:
            raise missing_extra("onnxruntime", "onnx") from error
        except Exception as error:  # both runtimes raise many kinds
            if is_out_of_memory(error):
                raise
            raise EarsweepError(
                f"{file}: does not load ({first_line(error)}). Give a TorchScript file, or an ONNX file "
                "named *.onnx."
            ) from error

    def _script(self, file: Path, device: torch.device) -> Callable[[Tensor], Tensor]:
        with warnings.catch_warnings(action="ignore"):  # torch calls TorchScript deprecated
            module = torch.jit.load(file, map_location=device).eval()
        return lambda images: next(tensors_in(module(images.to(device))))

    def _onnx(self, file: Path) -> Callable[[Tensor], Tensor]:
        import onnxruntime

        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        (entry,) = session.get_inputs()
        fixed, _, _, side = (axis if isinstance(axis, int) else 0 for axis in entry.shape)
        self.size = side or self.size
        self.batch = fixed or self.batch

        def run(images: Tensor) -> Tensor:
            filled = images.cpu()[torch.arange(fixed or len(images)) % len(images)]
            return torch.from_numpy(session.run(None, {entry.name: filled.numpy()})[0])[: len(images)]

        return run

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the model's first output for [B, S, S, 3] pixels in 0..255, in fp32."""
        images = pixels.permute(0, 3, 1, 2).div(255).contiguous() * (self._white - self._black) + self._black
        try:
            output = torch.cat([self._run(part) for part in images.split(self.batch)]).float()
            if len(output) != len(images):
                raise ValueError(f"{len(output)} outputs for {len(images)} images")
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = str(error).strip().rpartition("\n")[2]  # TorchScript puts the cause last
            raise EarsweepError(
                f"{self.name}: fails on {list(images.shape)} RGB images ({cause}). Check --input-size."
            ) from error
        return output

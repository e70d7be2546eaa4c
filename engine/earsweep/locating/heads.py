"""The small heads on the backbone's tokens, whose weights come with the package."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from earsweep.locating.backbone import BLOCKS, WIDTH

FILE = Path(__file__).with_name("heads.safetensors")
CREDIT = (
    "Trained on the Face Research Lab London Set (DeBruine and Jones, doi:10.6084/m9.figshare.5047666.v5) "
    "and EarsDetectionPose (universe.roboflow.com/nutrition5k/earsdetectionpose), both CC BY 4.0."
)

EAR, EYE = KINDS = range(2)
EAR_CROP, EYE_CROP, PHOTOGRAPH, DRAWING = CONTENTS = range(4)  # what an image is; noise is a drawing
# A detection's values. The box is in fractions of the image, and the side's logit is positive for L.
LOGIT, X, Y, W, H, SIDE = range(6)

EYE_RADII = 6  # an eye's box is a square of so many radii around the centre of its iris
ZOOM = 1.8  # a close-up is a square of so many times a box's longer side
CLOSE_UP_SIZE, CONTENT_SIZE = 168, 112  # in pixels
_CHANNELS = 72


class DetectionHead(nn.Module):
    """Predicts an ear and an eye at each token."""

    def __init__(self) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(len(BLOCKS) * WIDTH, _CHANNELS, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GELU(), nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=1)) for _ in range(3)
        )
        self.predict = nn.Sequential(nn.GELU(), nn.Conv2d(_CHANNELS, len(KINDS) * 6, 1))

    def forward(self, tokens: Tensor) -> Tensor:
        """[B, C, N, N] -> [B, kinds, 6, N, N] detections."""
        hidden = self.reduce(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        logit, x, y, width, height, side = self.predict(hidden).float().unflatten(1, (-1, 6)).unbind(2)
        count = tokens.shape[3]
        centres = torch.arange(count, device=tokens.device) + 0.5
        box = centres + x, centres[:, None] + y, width.exp(), height.exp()
        return torch.stack([logit, *(value / count for value in box), side], 2)


class Heads(nn.Module):
    """One head for whole photographs, one for close-ups, and a classifier of `CONTENTS`."""

    def __init__(self) -> None:
        super().__init__()
        self.whole = DetectionHead()
        self.close_up = DetectionHead()
        self.content = nn.Linear(2 * WIDTH, len(CONTENTS))

    def save(self, path: Path) -> None:
        weights = {name: tensor.half().cpu().contiguous() for name, tensor in self.state_dict().items()}
        path.write_bytes(save(weights, {"credit": CREDIT}))

    @classmethod
    def load(cls) -> "Heads":
        with torch.device("meta"):
            heads = cls()
        heads.load_state_dict(load_file(FILE), assign=True)
        return heads.float().eval().requires_grad_(False)

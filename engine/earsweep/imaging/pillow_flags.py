"""Decode under Pillow's defaults, whatever another library has set its process-wide flags to."""

import threading
from typing import Any

from PIL import BmpImagePlugin, Image, ImageFile

from earsweep.core.caller import Override
from earsweep.core.limits import MAX_PIXELS


class _TrueElsewhere(threading.local):
    """Stands in for a flag that the caller has set, so that it stays set for the caller's other threads."""

    depth = 0  # of this thread's `PillowDefaults`

    def __bool__(self) -> bool:
        return not self.depth


_ELSEWHERE = _TrueElsewhere()


def _get() -> tuple[Any, ...]:
    return ImageFile.LOAD_TRUNCATED_IMAGES, BmpImagePlugin.USE_RAW_ALPHA, Image.MAX_IMAGE_PIXELS


def _put(flags: tuple[Any, ...]) -> None:
    ImageFile.LOAD_TRUNCATED_IMAGES, BmpImagePlugin.USE_RAW_ALPHA, Image.MAX_IMAGE_PIXELS = flags


def _wanted(flags: tuple[Any, ...]) -> tuple[Any, ...]:
    pads, raw_alpha, limit = flags
    # Pillow refuses an image of twice its limit.
    return pads and _ELSEWHERE, raw_alpha and _ELSEWHERE, limit and max(limit, MAX_PIXELS // 2)


_FLAGS = Override(_get, _put, _wanted)


class PillowDefaults:
    """A context in which no truncated file is padded, and only `MAX_PIXELS` limits an image's size."""

    def __enter__(self) -> None:
        _ELSEWHERE.depth += 1
        _FLAGS.__enter__()

    def __exit__(self, *_: object) -> None:
        _FLAGS.__exit__()
        _ELSEWHERE.depth -= 1

"""Whether the check for crops stops on each set, and its verdict on single images. Prints JSON."""

import argparse
import json

import numpy as np

from earsweep import EarsweepError
from earsweep.data.reading import read_samples
from earsweep.data.samples import evenly_spaced
from earsweep.locating.crop_check import SURE, content_probabilities, require_ear_crops
from earsweep.locating.heads import EAR_CROP, EYE_CROP, PHOTOGRAPH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", help="folders or manifests")
    parser.add_argument("--images", type=int, default=400, help="of each set, to judge singly")
    args = parser.parse_args()

    figures = {}
    for name in args.sets:
        samples, stops = read_samples(name, False), False
        try:
            require_ear_crops(samples, None)
        except EarsweepError:
            stops = True
        found = np.vstack([*content_probabilities(samples, evenly_spaced(len(samples), args.images), None)])
        figures[name] = {
            "stops": stops,
            "images": len(found),
            "ear_crops": int((found.argmax(1) == EAR_CROP).sum()),
            "refused": int((found[:, [PHOTOGRAPH, EYE_CROP]].sum(1) > SURE).sum()),
        }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()

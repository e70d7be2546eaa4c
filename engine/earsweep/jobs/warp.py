"""`warp`: one aligned 112 x 112 picture per image, and a contact sheet."""

import numpy as np

from earsweep.alignment.sheets import contact_sheet, warp_sheet
from earsweep.core.device import use_device
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.core.version import versions
from earsweep.data.reading import read_data
from earsweep.data.samples import evenly_spaced
from earsweep.data.sidecars import relative_names
from earsweep.jobs.results import PictureResult
from earsweep.locating.crop_check import is_checked, require_ear_crops
from earsweep.pipeline.preprocess import EXAMPLES, MASK_FOLDER, Preprocessor
from earsweep.settings.sweeping import WarpSettings
from earsweep.store.atomic import write_arrays
from earsweep.store.pictures import PictureFolder, save_sheet
from earsweep_kernels.fan import CANVAS


def warp(settings: WarpSettings, progress: Progress) -> PictureResult:
    """Write each image as it looks after orientation and alignment. Pictures of an earlier run are reused."""
    with use_device(settings.device) as device:
        watch = Stopwatch(device)
        folder = PictureFolder(settings.out)
        samples = read_data(settings, labelled=False)
        names = dict(zip(samples.paths, relative_names(samples, ".png"), strict=True))
        preprocessor = Preprocessor(settings, samples, device, settings.out / MASK_FOLDER, orients=True)
        if preprocessor.identity.map and is_checked(settings):
            require_ear_crops(samples, settings.bit_depth)
        identity = {"pictures": "canvases", "decoder": settings.decoder, **preprocessor.identity.to_json()}
        identity["images_fingerprint"] = samples.fingerprint
        folder.require_free(list(names.values()))
        earlier = folder.resumed_record(identity, settings.overwrite)
        with watch.stage("align"):
            pixels = preprocessor.pixels(CANVAS, progress, earlier.get("mirrored"))

        paths = pixels.samples.paths
        canvases = pixels.values.cpu().numpy()
        reused = 0
        with folder.claim_pictures(identity, list(names.values()), settings.overwrite):
            folder.update(mirrored=pixels.mirrored)
            if pixels.uncertain_side is not None:  # a resumed run keeps the earlier list
                folder.update(uncertain_side=pixels.uncertain_side)
            with watch.stage("write"), progress.task("Writing", len(paths)) as advance:
                for path, canvas in zip(paths, canvases, strict=True):
                    if folder.has(names[path]):
                        reused += 1
                    else:
                        folder.save(names[path], canvas, {})
                    advance(1)
            if pixels.fans is not None:
                write_arrays(folder.path / "fans.npz", path=np.array(paths), fan=pixels.fans)
            folder.save_list("skipped", pixels.samples.skipped)
            folder.save_list("fallbacks", pixels.fallbacks)
            some = [canvases[row] for row in evenly_spaced(len(paths), EXAMPLES)]
            save_sheet(folder.path, warp_sheet(pixels.examples) if pixels.examples else contact_sheet(some))
            folder.update(versions=versions(), complete=True)
    counts = len(paths), reused, list(pixels.samples.skipped), pixels.fallbacks
    return PictureResult(folder.path, "canvases", *counts, watch.seconds())

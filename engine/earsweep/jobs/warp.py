"""`warp`: one aligned 112 x 112 picture per image, and a contact sheet."""

import numpy as np

from earsweep.alignment.prepare import EXAMPLES
from earsweep.core.device import using
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.core.version import versions
from earsweep.data.samples import spread
from earsweep.data.sidecars import relative_names
from earsweep.jobs.aligning import OWN_MASKS, Aligner
from earsweep.jobs.results import PictureResult
from earsweep.jobs.settings.sweeping import WarpSettings
from earsweep.reporting.sheet import plain_sheet, warp_sheet
from earsweep.store.atomic import replacing
from earsweep.store.pictures import PictureFolder
from earsweep_kernels.fan import CANVAS


def warp(settings: WarpSettings, progress: Progress) -> PictureResult:
    with using(settings.device) as device:
        watch, folder = Stopwatch(device), PictureFolder(settings.out)
        samples = settings.samples(labelled=False)
        names = dict(zip(samples.paths, relative_names(samples, ".png"), strict=True))
        aligner = Aligner(settings, samples, device, settings.out / OWN_MASKS)
        identity = {
            "pictures": "canvases",
            "decoder": settings.decoder,
            "images_fingerprint": samples.fingerprint,
        }
        identity |= aligner.identity
        folder.require_free(list(names.values()))
        earlier = folder.earlier(identity, settings.overwrite)
        with watch.stage("align"):
            pixels = aligner.pixels(CANVAS, progress, earlier.get("mirrored"))

        paths, canvases, reused = pixels.samples.paths, pixels.values.cpu().numpy(), 0
        with folder.claim_pictures(identity, list(names.values()), settings.overwrite):
            folder.update(mirrored=pixels.mirrored)
            with watch.stage("write"), progress.task("Writing", len(paths)) as advance:
                for path, canvas in zip(paths, canvases, strict=True):
                    if folder.has(names[path]):
                        reused += 1
                    else:
                        folder.save(names[path], canvas, {})
                    advance(1)
            if pixels.fans is not None:
                with replacing(folder.path / "fans.npz") as file:
                    np.savez(file, path=np.array(paths), fan=pixels.fans)
            folder.save_list("skipped", pixels.samples.skipped)
            folder.save_list("fallbacks", pixels.fallbacks)
            some = [canvases[row] for row in spread(len(paths), EXAMPLES)]
            folder.save_sheet(warp_sheet(pixels.examples) if pixels.examples else plain_sheet(some))
            folder.update(versions=versions(), complete=True)
    skipped = [*pixels.samples.skipped]
    return PictureResult(
        folder.path, "canvases", len(paths), reused, skipped, pixels.fallbacks, watch.seconds()
    )

"""`locate`: a manifest of the ears or the eyes in photographs."""

from earsweep.core.device import provenance, use_device
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.reading import read_data
from earsweep.data.suffixes import is_image
from earsweep.imaging.pixels import Reader, require_usable
from earsweep.jobs.results import LocateResult
from earsweep.locating import heads
from earsweep.locating.located import Located
from earsweep.locating.locator import Locator
from earsweep.locating.search import PART, search
from earsweep.settings.sweeping import LocateSettings
from earsweep.store.atomic import write_csv
from earsweep.store.fingerprint import file_fingerprint
from earsweep.store.locations import MANIFEST, OTHERS, LocationFolder
from earsweep.store.pictures import save_sheet


def locate(settings: LocateSettings, progress: Progress) -> LocateResult:
    """Find the ears or the eyes in each photograph, and write them as a manifest with a contact sheet."""
    kind = heads.EAR if settings.find == "ears" else heads.EYE
    with use_device(settings.device) as device:
        watch, folder = Stopwatch(device), LocationFolder(settings.out)
        reader = Reader(settings.decoder, device, settings.strict, progress, settings.bit_depth, PART)
        samples = read_data(settings, labelled=False if is_image(settings.data.name) else None)
        samples.require_own_images()
        reader.require_depth(samples)
        locator = Locator(kind, device, settings.random_weights)
        identity = {name: getattr(settings, name) for name in ("find", "random_weights", "bit_depth")}
        identity |= {
            "images_fingerprint": samples.fingerprint,
            "heads_fingerprint": file_fingerprint(heads.FILE),
        }
        with folder.claim(identity, settings.overwrite):
            searched, unusable, reused = search(samples, locator, reader, folder)
            require_usable(samples, unusable, settings.strict)
            located = Located(samples, searched, kind, settings.margin)
            skipped = list(samples.without(unusable | located.choose(settings.min_confidence)).skipped)
            tables = {name: located.table(folder.path, name == OTHERS) for name in (MANIFEST, OTHERS)}
            for name, table in tables.items():
                write_csv(folder.path / name, *table)
            folder.save_list("skipped", skipped)
            save_sheet(folder.path, located.sheet(settings.bit_depth))
            folder.update(settings=settings.plain(), **provenance(device), complete=True)
    found, others = (len(lines) for _, lines in tables.values())
    counts = len(searched), reused, found, others
    return LocateResult(folder.path, folder.path / MANIFEST, settings.find, *counts, skipped, watch.seconds())

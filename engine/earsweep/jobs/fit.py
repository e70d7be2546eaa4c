"""`fit`: an encoder from images, with or without their subjects."""

from dataclasses import replace
from pathlib import Path

from earsweep.core.device import peak_memory, provenance, use_device
from earsweep.core.paths import without_folders
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.pairs import AllPairs
from earsweep.data.protocols import require_both_classes
from earsweep.data.reading import read_data
from earsweep.data.samples import Samples
from earsweep.encoder.card import card_text, measure_costs
from earsweep.encoder.copied import CopiedProjection
from earsweep.encoder.folder import CARD, EncoderBundle, EncoderFolder
from earsweep.encoder.graph import EncoderGraph
from earsweep.encoder.learned import LearnedProjection
from earsweep.encoder.projection import FeatureReader, Fitted, Projection
from earsweep.encoder.unlabelled import UnlabelledProjection
from earsweep.evaluation.thresholds import held_out_metrics, thresholds
from earsweep.imaging.pixels import require_usable
from earsweep.jobs.results import FitResult
from earsweep.pipeline.exclusions import require_few_skipped
from earsweep.pipeline.preprocess import MASK_FOLDER, Preprocessor, warn_of_problems
from earsweep.settings.encoding import FitSettings
from earsweep.store.atomic import write_text
from earsweep.store.fingerprint import fingerprint
from earsweep.store.folder import Record


def fit(settings: FitSettings, progress: Progress) -> FitResult:
    """Fit an encoder and save it, unless the output folder already holds the same one."""
    with use_device(settings.device) as device:
        watch = Stopwatch(device)
        folder = EncoderFolder(settings.out)
        with watch.stage("setup"):
            samples = require_usable(read_data(settings, labelled=None), {}, settings.strict)
            if samples.has_subjects:
                require_both_classes(AllPairs(samples.subjects), "all-pairs", samples)
            learned = LearnedProjection if samples.has_subjects else UnlabelledProjection
            projection = CopiedProjection(settings) if settings.from_ else learned(settings)
            if projection.preprocessing is None:
                settings = replace(settings, orient=settings.orient or "auto")
            masks = Path(f"{folder.path.resolve()}{MASK_FOLDER}")  # beside it, since they name subjects
            preprocessor = Preprocessor(settings, samples, device, masks, projection.preprocessing)
            preprocessor.reader.require_depth(samples)
            graph = EncoderGraph(projection.branches).eval()
            identity = {
                "models": [branch.model.identity.to_json() for branch in graph.branches],
                "layers": [head.config for head in graph.heads],
                "turn": [branch.turn for branch in graph.branches if branch.turn] or None,
                "images_fingerprint": fingerprint([samples.fingerprint, samples.persons]),
                **{name: getattr(settings, name) for name in ("values", "seed", "decoder")},
                **preprocessor.identity.to_json(),
            }
        skipped = list(samples.skipped)
        with folder.claim(without_folders(identity), settings.overwrite):
            if folder.valid_record() is None:
                with watch.stage("orient"):
                    preprocessor.learn_orientation(progress)
                orienter = preprocessor.orienter() if preprocessor.identity.orient == "auto" else None
                encoder = EncoderBundle(graph.to(device), preprocessor.preprocessing, orienter)
                features = FeatureReader(samples, encoder, preprocessor, device, progress)
                fitted = projection.fit(features, watch)
                lost = dict(features.skipped)
                usable = samples.without(
                    {row: lost[path] for row, path in enumerate(samples.paths) if path in lost}
                )
                warn_of_problems(skipped := list(usable.skipped), features.fallbacks)
                if samples.has_subjects:
                    require_few_skipped(usable, settings.max_skipped)
                record = _describe(projection, fitted, usable)
                record["card"] = measure_costs(encoder, device)
                folder.save(encoder, **record, **provenance(device), peak_memory=peak_memory(device))
                write_text(folder.path / CARD, card_text(folder.record()))
            record = folder.record()
    stored = {
        name: record[name] for name in ("images", "subjects", "values", "held_out", "thresholds", "card")
    }
    return FitResult(folder.path, record["fingerprint"], **stored, skipped=skipped, seconds=watch.seconds())


def _describe(projection: Projection, fitted: Fitted, usable: Samples) -> Record:
    """The entries of `encoder.json` that say what the encoder was fitted on, and how well it does."""
    held_out = {"on": projection.measured_on, **held_out_metrics(fitted.scores)} if fitted.scores else None
    return {
        "values": fitted.templates.shape[1],
        "int8_scale": 127 / min(1.0, 1.25 * fitted.templates.abs().max().item() or 1.0),
        "thresholds": thresholds(fitted.scores) if usable.has_subjects else {},
        "held_out": held_out,
        "calibration": projection.calibration,
        "images": len(usable),
        "subjects": len(set(usable.columns["subject"]) - {""}),
        "images_skipped": len(usable.skipped),
        "trained_on": " ".join(sorted(projection.trained_on | fitted.learned)),
        **fitted.record,
    }

"""The keywords of each command, for editors and type checkers. Do not edit: run `make keywords`.

None means that a keyword is not given.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Required, TypedDict, Union

from earsweep.core.progress import Progress

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import nn

Location = str | PathLike[str]
Model = Union[Location, "nn.Module"]
Names = str | Sequence[str]  # a sequence, or one text with commas


class Keywords(TypedDict, total=False):
    progress: Progress | None
    """Follows the work, to draw a bar."""


class WeightsKeywords(Keywords, total=False):
    random_weights: bool | None
    """Use seeded random weights, which need no download. The results say so."""


class DeviceKeywords(Keywords, total=False):
    device: str | None
    """Where to compute: auto, cpu, cuda or cuda:N. Default: auto."""


class DemoKeywords(WeightsKeywords, DeviceKeywords, total=False):
    out: Location | None
    """The folder to write to. Default: earsweep-demo."""


class ProtocolKeywords(Keywords, total=False):
    protocol: Location | None
    """The pairs: all-pairs, first-second, or a list of pairs. `evaluate` also has uerc2023. Default:
    all-pairs."""
    same: Names | None
    """Keep only pairs that agree in this column. May be repeated."""
    different: Names | None
    """Keep only pairs that differ in this column. May be repeated."""


class DataKeywords(Keywords, total=False):
    where: Names | Mapping[str, object] | Sequence[tuple[str, str]] | None
    """Keep only these samples. May be repeated: values of one column are alternatives."""
    min_sessions: int | None
    """Keep only subjects with this many sessions."""
    one_per: Names | None
    """Keep the first sample of each combination of these columns."""
    expect: Names | Mapping[str, object] | Sequence[tuple[str, str]] | None
    """Warn unless the filters leave images=N or subjects=N, counted before decoding."""
    boxes: Location | None
    """Crop each image to its boxes in a COCO file, or in a folder of LabelMe or YOLO files. Default: the
    manifest's columns left, top, right and bottom."""
    box_label: Names | None
    """The labels to take from --boxes. Default: the only one, or those of ears."""
    strict: bool | None
    """Stop at the first unusable file, instead of listing it."""
    bit_depth: int | None
    """The bits in use in 16-bit images. Default: 16, and an error if they seem fewer."""
    subject_pattern: str | None
    """Take the subject from this pattern's first group in each relative path. Named groups become columns.
    Default: the layout's rule."""


class OverwriteKeywords(Keywords, total=False):
    overwrite: bool | None
    """Replace what an earlier command left in --out."""


class InspectKeywords(ProtocolKeywords, DataKeywords, OverwriteKeywords, total=False):
    sheet: Location | None
    """Write a contact sheet, as .jpg or .png."""


class FolderKeywords(OverwriteKeywords, total=False):
    out: Required[Location]
    """The folder to write to. Running the same command again resumes there."""


class DecodeKeywords(WeightsKeywords, DeviceKeywords, total=False):
    decoder: str | None
    """Decode with auto, dali or pillow. Default: auto."""


class AuditKeywords(DataKeywords, FolderKeywords, DecodeKeywords, total=False):
    against: Location | None
    """A training set that must not overlap with DATA."""
    encoder: Location | None
    """Judge labels with this encoder. Default: a layer of ResNet-18."""
    no_pictures: bool | None
    """Write no pictures.html, which shows the findings."""


class LayersKeywords(WeightsKeywords, total=False):
    weights: Location | None
    """Weights for a timm architecture, in place of the pretrained ones: .pth, .pt, .bin or .safetensors."""
    size: int | str | tuple[int, int] | None
    """The model's input in pixels: one side, or height x width. Default: the model's own."""


class DryRunKeywords(OverwriteKeywords, total=False):
    out: Location | None
    """The folder to write to. Running the same command again resumes there."""


class LabelKeywords(Keywords, total=False):
    labels: Location | None
    """A manifest or a list of paths for the templates. Default: the file's own labels."""
    templates: Location | ArrayLike | None
    """The templates, one per row. From Python, an array."""
    subjects: Location | ArrayLike | None
    """One subject per line, or a .npy. From Python, a sequence."""


class BatchKeywords(DecodeKeywords, total=False):
    batch: int | None
    """Images per forward pass. It is halved if memory runs out. Default: for `embed`, 256 on a GPU and 8
    on a CPU; otherwise by --memory."""


class RunningKeywords(BatchKeywords, total=False):
    size: int | str | tuple[int, int] | None
    """The model's input in pixels: one side, or height x width. Default: the model's own."""
    precision: str | None
    """Precision of network and store. Default: fp32."""
    mean: str | Sequence[float] | None
    """Normalisation mean, for pixels in 0..1. Default: the model's."""
    std: str | Sequence[float] | None
    """Normalisation standard deviation. Default: the model's."""
    memory: int | str | None
    """Budget for activations and scores on the device, as 4GB. Default: 60% of a host's free memory, or
    85% of a GPU's."""


class NetworkKeywords(RunningKeywords, total=False):
    model: Model | None
    """A timm name, a hub id (OWNER/REPO, hf-hub:REPO or hf:REPO), a checkpoint, lbp, hog or sift."""
    weights: Location | None
    """Weights for a timm architecture, in place of the pretrained ones: .pth, .pt, .bin or .safetensors."""
    layers: Names | None
    """Layers to take. `*` crosses dots. Default: all."""


class GroupKeywords(Keywords, total=False):
    by: Names | None
    """Measure each group of this column."""
    fmr: float | None
    """The FMR of the groups' one threshold. Default: 1e-3."""


class PageKeywords(GroupKeywords, total=False):
    no_pictures: bool | None
    """Write no pictures.html, which shows the hardest pairs."""


class SkipKeywords(Keywords, total=False):
    max_skipped: float | None
    """Give no figure if more than this share of the images, and over 5, are unusable. Default: 0.05."""


class MeasureKeywords(SkipKeywords, total=False):
    include_training: bool | None
    """Also measure the people that the model learned from, and mark the result."""


class ClusterKeywords(DeviceKeywords, total=False):
    workers: int | None
    """Start N local Dask workers, one per GPU."""
    scheduler: Location | None
    """Use the workers of this Dask scheduler."""


class SegmenterKeywords(DecodeKeywords, total=False):
    segmenter: Location | None
    """hf:REPO of SAM 2, or a TorchScript, ONNX or distilled file. Default: hf:facebook/sam2.1-hiera-tiny."""
    distil: int | None
    """Segment N images, and distil a fast network for the rest."""
    input_size: int | None
    """Input side of a segmenter or landmark model (256)."""
    no_crop_check: bool | None
    """Go on even if ear crops are needed, and most images seem to be photographs."""


class ImageKeywords(SegmenterKeywords, DataKeywords, OverwriteKeywords, total=False):
    map: str | None
    """The ear's outline: segmentation, landmark, union, intersection. Default: what is given; with both,
    union for a fan and segmentation for mask."""
    masks: Location | None
    """One mask per image. Default: the manifest's `mask` column, or else run `segment`."""
    landmarks: Location | None
    """One .txt or .pts file per image, a network of `train --task landmarks`, or a TorchScript or ONNX
    model. Default: the manifest's `landmarks` column."""
    landmark_range: Names | None
    """The values that a landmark model takes, such as -1,1. Default: 0,1."""
    landmark_padding: float | None
    """Give a landmark model a square of X times the image's longer side. Default: stretch the image."""
    align: str | None
    """How to align each image: resize, eye, mask, fan, axis-fan. Default: resize."""
    orient: str | None
    """Mirror images so that all ears face one way: none, labels (by the `side` column) or auto. Default: a
    trained model's own; else labels if every image has a side, or auto. `embed` mirrors nothing for
    other models."""
    eye_ratio: float | None
    """The eye's radius over the distance of its corners. Default: 0.2."""


class FeatureKeywords(ClusterKeywords, ImageKeywords, total=False):
    hog_block: int | None
    """Cells along a HOG block's side. Default: 2."""
    hog_overlap: int | None
    """Cells that neighbouring HOG blocks share. Default: 1."""
    sift_keypoints: int | None
    """Maximum number of SIFT keypoints per image. Default: 200."""


class ScoreKeywords(
    PageKeywords, MeasureKeywords, ProtocolKeywords, RunningKeywords, FeatureKeywords, total=False
):
    sift_ratio: float | None
    """Threshold of SIFT's ratio test. Default: 0.8."""
    sift_angle: float | None
    """Tolerance on the angle of a SIFT match. Default: 4.0."""
    sift_length: float | None
    """Tolerance on its length, in image sides. Default: 0.15."""
    norms: Names | None
    """How to normalise a layer: channel, patch, whole, spatial-mean, channel-mean, or all. Default:
    channel,spatial-mean."""
    centre: bool | None
    """Subtract the set's mean template, and renormalise."""


class SweepKeywords(DryRunKeywords, LabelKeywords, NetworkKeywords, ScoreKeywords, total=False):
    screen: bool | None
    """Drop weak layers on samples, and score the rest on all pairs."""
    keep: int | None
    """With --screen: layers per norm to score on all pairs. Default: 3."""


class ExtractKeywords(DryRunKeywords, NetworkKeywords, FeatureKeywords, total=False):
    """No keywords beyond those of its bases."""


class SearchKeywords(Keywords, total=False):
    max_learnables: int | str | None
    """Parameter limit of a fusion, as 2M. Two layers of one network count as the deeper one."""
    quick: bool | None
    """Use the stored sample of pairs, and do not score all again."""


class FuseKeywords(SearchKeywords, FolderKeywords, DeviceKeywords, total=False):
    with_: Location | Sequence[Location] | None
    """Runs whose best row joins every fusion. Give it last."""
    join_last: bool | None
    """Choose the layers first, and add --with to the best only, as the layer-sweep paper does."""
    norms: Names | None
    """Use only rows with these norms."""
    memory: int | str | None
    """Budget for scoring all pairs again."""


class StudyKeywords(SearchKeywords, DryRunKeywords, ScoreKeywords, total=False):
    cnns: Required[Names]
    """The CNNs to sweep."""
    vits: Required[Names]
    """The ViTs to sweep."""
    handcrafted: Names | None
    """Added to each best fusion. Default: lbp,hog,sift."""
    fuse_norm: str | None
    """The norm of the tables and fusions. Default: channel."""
    shallow: bool | None
    """Also fuse early layers, as in the lower half of Table III: up to 200,000 learnables of the CNN, and
    the first half of the ViT. --max-learnables sets one limit for both instead."""


class EvaluateKeywords(
    MeasureKeywords,
    LabelKeywords,
    ProtocolKeywords,
    GroupKeywords,
    OverwriteKeywords,
    DeviceKeywords,
    total=False,
):
    genuine: Location | ArrayLike | None
    """Genuine scores, one per line."""
    impostor: Location | ArrayLike | None
    """Impostor scores, one per line."""
    distance: bool | None
    """The scores are distances: lower means more alike."""
    probes: Location | None
    """The templates to search for in --gallery."""
    out: Location | None
    """Also write a report to this folder."""
    data: Location | None
    """Where the report finds the images, if they moved."""
    memory: int | str | None
    """Budget for scoring templates."""
    no_pictures: bool | None
    """Write no pictures.html, which shows the worst images."""


class CompareKeywords(FolderKeywords, MeasureKeywords, ProtocolKeywords, DeviceKeywords, total=False):
    labels: Location | None
    """A manifest or a list of paths for the templates."""
    memory: int | str | None
    """Budget for scoring templates."""


class ScoresKeywords(OverwriteKeywords, DeviceKeywords, total=False):
    row: Location | None
    """The row to write. Default: the best."""
    out: Required[Location]
    """A name that ends in .csv or .zarr."""
    both_directions: bool | None
    """Write each pair twice, once for each image as the probe. bob's rank-1 needs it."""
    data: Location | None
    """Where the run's data is now, if it has moved."""
    model: Model | None
    """The run's model, if its name does not find it."""
    memory: int | str | None
    """Budget for activations and scores."""


class ReportKeywords(PageKeywords, DeviceKeywords, total=False):
    """No keywords beyond those of its bases."""


class FitKeywords(FolderKeywords, SkipKeywords, ImageKeywords, total=False):
    model: Model | Sequence[Model] | None
    """A network; may be repeated. Default: convnext_tiny.fb_in22k at 144x96, or 128 for fans and eyes."""
    weights: Location | None
    """Weights for a timm architecture, in place of the pretrained ones: .pth, .pt, .bin or .safetensors."""
    size: int | str | tuple[int, int] | None
    """The model's input in pixels: one side, or height x width. Default: each model's own."""
    layers: Names | None
    """Each name applies to the models that have it. Default: three or four in the middle; for a fine-tuned
    checkpoint, up to four before its last block; for another checkpoint, its embedding."""
    values: int | None
    """Maximum template length. Few images give fewer. Default: 512."""
    from_: Location | None
    """Reproduce the scores of this sweep or fusion."""
    best: int | None
    """With --from a sweep: average the scores of its best N rows. Default: 1."""
    seed: int | None
    """Seed of the folds, or of the augmented views. Default: 0."""
    turn: float | None
    """Average each image turned this far each way, at twice the operations. Default: 12 for a checkpoint
    that was trained with mirror images, or else 0."""


class EncoderKeywords(WeightsKeywords, total=False):
    model: Model | Sequence[Model] | None
    """A network to use as it is, in place of an encoder. Its pooled output is the template. With an
    encoder, from Python only: the modules that it was fitted on."""
    weights: Location | None
    """Weights for a timm architecture, in place of the pretrained ones: .pth, .pt, .bin or .safetensors."""
    size: int | str | tuple[int, int] | None
    """The model's input in pixels: one side, or height x width. Default: the model's own."""
    layers: Names | None
    """Take this layer of --model, as a sweep's row does."""
    norms: Names | None
    """That row's norm. Default: channel."""
    mean: str | Sequence[float] | None
    """Normalisation mean, for pixels in 0..1. Default: the model's."""
    std: str | Sequence[float] | None
    """Normalisation standard deviation. Default: the model's."""


class EmbedKeywords(EncoderKeywords, BatchKeywords, ClusterKeywords, ImageKeywords, total=False):
    encoder: Location | None
    """The folder that `fit` wrote."""
    out: Location | None
    """A name that ends in .npz, .zarr, .parquet or .mat."""
    update: bool | None
    """Embed only what is new or changed, and drop what is gone. The file keeps its --dtype and
    --shard-rows; give the other flags again."""
    shard_rows: int | None
    """Write a folder of Parquet files of N rows each, as it goes."""
    dtype: str | None
    """Store as fp16, fp32 or int8. Default: fp16, or fp32 for a sweep's uncentred row of up to 16,384
    values."""
    min_quality: float | None
    """Skip and list images of lower quality."""
    precision: str | None
    """What the network computes in. Default: on a GPU the fastest that agrees with fp32, or else fp32."""


class CalibrateKeywords(MeasureKeywords, OverwriteKeywords, DeviceKeywords, total=False):
    labels: Location | None
    """A manifest that gives the templates their subjects, persons and sides."""
    fmr: float | None
    """Show the threshold for this FMR."""
    fpir: float | None
    """Show the threshold for this FPIR."""
    gallery_size: int | None
    """Show it for a gallery of N subjects."""
    out: Required[Location]
    """The .json file to write. It holds every rate and size."""


class EnrolKeywords(Keywords, total=False):
    gallery: Required[Location]
    """The template file to change. It is made if it is absent."""
    pool: bool | None
    """From now on, keep one mean template per subject and side."""
    remove: str | Sequence[str] | None
    """Remove this subject, or with TEMPLATES replace it. May be repeated."""
    subject: Location | None
    """Enrol all the templates as this subject."""
    labels: Location | None
    """A manifest that gives the templates their subjects, persons and sides."""


class MatchKeywords(OverwriteKeywords, DeviceKeywords, total=False):
    top: int | None
    """Candidates to list per probe. Default: 5."""
    calibration: Location | None
    """Decide with what `calibrate` wrote."""
    fmr: float | None
    """Decide at this FMR per comparison. Without --calibration, it is the encoder's threshold for 1e-2,
    1e-3 or 1e-4."""
    fpir: float | None
    """With --calibration: accept this share of strangers. Default: 0.01."""
    threshold: float | None
    """Decide at this cosine similarity instead."""
    out: Location | None
    """Also write the matches to this CSV."""


class ExportKeywords(EncoderKeywords, OverwriteKeywords, total=False):
    out: Required[Location]
    """The .onnx file to write."""


class SubmissionKeywords(OverwriteKeywords, total=False):
    out: Required[Location]
    """The .npy file to write."""


class PictureKeywords(DataKeywords, FolderKeywords, total=False):
    """No keywords beyond those of its bases."""


class LocateKeywords(DecodeKeywords, PictureKeywords, total=False):
    find: str | None
    """What to find. Default: ears."""
    min_confidence: float | None
    """Keep what is found with at least this confidence. Default: 0.6."""
    margin: float | None
    """Add this share of an ear's box on each of its sides. Default: 0.0."""


class SegmentKeywords(ClusterKeywords, SegmenterKeywords, PictureKeywords, total=False):
    """No keywords beyond those of its bases."""


class WarpKeywords(PictureKeywords, ImageKeywords, total=False):
    """No keywords beyond those of its bases."""


class RecipeKeywords(SkipKeywords, ImageKeywords, total=False):
    recipe: str | None
    """fine-tune, which is the default for a pretrained model, or paw-vit, which is that of the ViTs."""
    size: int | str | tuple[int, int] | None
    """The model's input in pixels: one side, or height x width. Default: a checkpoint's own; 112 for
    paw-vit, the ViTs, fans and eyes; 128x80 for the default networks; else 96x64."""
    epochs: int | None
    """Number of epochs. Default: 16; a default network with a teacher: 40; paw-vit: 100."""
    batch: int | None
    """Batch size, over all processes. Default: 64; the default networks: 32; paw-vit: 128."""
    learning_rate: float | None
    """AdamW's peak rate. Default: 0.016 times the median weight matrix's root mean square; the default
    network: 7e-4; the default student: 2e-3; paw-vit: 3e-4; from random weights: 1e-3."""
    weight_decay: float | None
    """AdamW's weight decay. Default: 0.05; paw-vit: 0.1."""
    scale: float | None
    """CosFace's scale s. Default: 10; paw-vit: 64."""
    margin: float | None
    """CosFace's margin m. Default: 0.1; paw-vit: 0.4."""
    class_share: float | None
    """Fill a batch's classes up at random to this share of all. Default: 1; paw-vit: 0.3."""
    part_share: float | None
    """Share of the loss that is taken on parts of a middle layer. Default: 0.5; 0 for paw-vit, the ViTs
    and an IResNet."""
    augment: Names | None
    """none, or any of turn, recolour, degrade, mirror, shift, colour, erase. Default: the first four;
    paw-vit: none."""
    validation: float | None
    """Share of the people who are held out. Default: 0.1."""
    leave_out: str | None
    """Leave out the subjects whose names end in these numbers."""
    seed: int | None
    """Seed of the first training. Default: 0."""
    repeats: int | None
    """Number of trainings, each with the next seed, in seed-1/ and so on. Default: 1."""


class TrainKeywords(FolderKeywords, RecipeKeywords, total=False):
    arch: Location | None
    """A MODEL to fine-tune, or vit-t, vit-s, vit-b or vit-l. Default: convnext_tiny.fb_in22k; with
    --teacher: convnext_atto.d2_in1k; paw-vit: vit-t."""
    weights: Location | None
    """Weights for a timm architecture, in place of the pretrained ones: .pth, .pt, .bin or .safetensors."""
    teacher: Location | None
    """A checkpoint whose features to learn as well."""
    fit: bool | None
    """Then fit an encoder, in the folder `encoder`: on the untrained network if that does better."""


class TableKeywords(DryRunKeywords, RecipeKeywords, MeasureKeywords, total=False):
    archs: Names | None
    """The networks, as --arch of `train`. Default: vit-t,vit-s,vit-b,vit-l."""
    rows: Names | None
    """Preprocessings: resize, mask, fan, axis-fan, or a fan's map. Default:
    resize,mask,segmentation,landmark,union,intersection."""
    tests: Required[Location | Sequence[Location]]
    """The test sets."""
    test_masks: Location | Sequence[Location] | None
    """Masks, one folder per test set."""
    test_landmarks: Location | Sequence[Location] | None
    """Landmarks, likewise."""


class DoctorKeywords(DeviceKeywords, total=False):
    """No keywords beyond those of its bases."""


class BenchKeywords(WeightsKeywords, DeviceKeywords, OverwriteKeywords, total=False):
    model: Model | Sequence[Model] | None
    """A network; may be repeated. A named one gets random weights. Default: resnet18."""
    encoder: Location | None
    """Time this folder that `fit` wrote."""
    batch: int | str | Sequence[int] | None
    """Images per forward pass. Default: 256 on a GPU and 8 on a CPU."""
    precision: Names | None
    """Any of fp32, tf32, fp16 and bf16. Default: as for `embed`."""
    decoder: Names | None
    """Any of auto, dali and pillow. Default: auto."""
    size: int | str | tuple[int, int] | None
    """The model's input in pixels: one side, or height x width. Default: 112."""
    pretrained: bool | None
    """Download the trained weights. They are as fast, but give another cosine."""
    weights: Location | None
    """Weights for a timm architecture, in place of the pretrained ones: .pth, .pt, .bin or .safetensors."""
    mean: str | Sequence[float] | None
    """Normalisation mean, for pixels in 0..1. Default: the model's."""
    std: str | Sequence[float] | None
    """Normalisation standard deviation. Default: the model's."""
    masks: Location | None
    """The masks of DATA, for a model that aligns by them."""
    landmarks: Location | None
    """Its landmarks, likewise."""
    repeats: int | None
    """How often each combination is timed, from 2 up. Default: 5."""
    seconds: float | None
    """The length of a repeat, which has two batches at least. Default: 1; GPU: 2."""
    against: Location | None
    """Compare each rate with this earlier --out's."""
    out: Location | None
    """Write bench.csv, run.json and report.html here."""
    memory: int | str | None
    """Budget for activations and scores, as 4GB. A larger batch is not tried."""
    layers: Names | None
    """The first model's layers, for a sweep's stages. Default: all."""
    images: int | None
    """Templates to score: 28412 on a GPU, else 4096."""
    values: int | None
    """Template length: 200704 on a GPU, else 8192."""
    dense: int | None
    """Side of the dense product: 8192 on a GPU, else 3072."""

"""The suffixes by which picture files and archives are recognised."""

from functools import cache

from PIL import Image

HEIF_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
RAW_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos", ".mrw"}
    | {".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"}
)
_SHORT_COMPRESSED_TARS = (".tgz", ".tbz", ".tbz2", ".txz", ".tzst")
COMPRESSED_TARS = (".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tar.lz4", *_SHORT_COMPRESSED_TARS)
# Formats that Pillow lists, but that hold documents, video or arrays. IPTC can wrap an EPS.
NOT_PICTURES = frozenset({"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"})
# Pictures that must not be passed over in silence, even where Pillow lists no reader.
_OTHER_SUFFIXES = frozenset(
    {".avif", ".dcm", ".emf", ".eps", ".exr", ".jp2", ".jxl", ".mpo", ".webp", ".wmf", ".wsq"}
)


@cache
def image_suffixes() -> frozenset[str]:
    """Return the lower-case suffixes of picture files, with the dot, whether or not they can be decoded."""
    formats = Image.registered_extensions()
    pillow = {suffix for suffix, name in formats.items() if name in Image.OPEN and name not in NOT_PICTURES}
    return HEIF_SUFFIXES | RAW_SUFFIXES | _OTHER_SUFFIXES | pillow


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in image_suffixes()


def is_archive(name: str) -> bool:
    """Recognise a tar or a zip by its name, even a compressed tar, which is then refused."""
    return name.lower().endswith((".tar", ".zip", *COMPRESSED_TARS))

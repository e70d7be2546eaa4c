"""Write archives, and read back what a table of samples holds."""

import io
import tarfile
import zipfile

from earsweep.data.files import read_files


def pack(file, members):
    """Write a tar or a zip of names, each of which holds its own name, or of pairs of a name and bytes."""
    pairs = [(each, each.encode(errors="replace")) if isinstance(each, str) else each for each in members]
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix == ".zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in pairs:
                archive.writestr(name, data)
        return file
    with tarfile.open(file, "w") as archive:
        for name, data in pairs:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file


def pack_folder(file, folder):
    files = sorted(folder.rglob("*.jpg"), reverse=True)
    return pack(file, [(each.relative_to(folder).as_posix(), each.read_bytes()) for each in files])


def contents(samples):
    """Each sample's bytes, or why it has none."""
    return {
        path: content.problem or content.data
        for path, content in zip(samples.paths, read_files(samples.files), strict=True)
    }

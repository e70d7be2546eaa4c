import gzip
import os
import pickle
import tarfile
import zipfile

import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.core import limits
from earsweep.data.files import read_files, take_files
from earsweep.data.layouts import label_images
from earsweep.data.reading import read_samples
from earsweep.reporting.pairs import pictures
from tests.data.packing import contents, pack, pack_folder
from tests.support import need_weights

pytestmark = pytest.mark.quick

NAMES = ["a/1.jpg", "a/2.jpg", "b/1.jpg"]


@pytest.fixture(params=["set.tar", "set.zip"])
def archive(request, tmp_path):
    return tmp_path / request.param


def test_an_archive_reads_as_its_folder_does(ears, archive):
    packed, loose = read_samples(pack_folder(archive, ears)), read_samples(ears)
    assert packed.columns == loose.columns and packed.fingerprint == loose.fingerprint
    sent = pickle.loads(pickle.dumps(take_files(packed.files, [7, 3, 7])))
    assert [each.data for each in read_files(sent)] == [loose.files[row].read_bytes() for row in (7, 3, 7)]


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_members_come_in_natural_order_without_clutter_and_the_last_of_a_name_counts(archive):
    clutter = ["__MACOSX/2/2.jpg", "2/._2.jpg", "out/earsweep.json", "out/1.png", "2/notes.txt"]
    long = "10/" + "é" * 120 + ".JPG"
    members = [long, "./2/10.png", "/2/left/1.png", "../2/3.jpg", "2/2.jpg", ("./2/2.jpg", b"new"), *clutter]
    samples = read_samples(pack(archive, members))
    assert samples.paths == ["2/2.jpg", "2/3.jpg", "2/10.png", "2/left/1.png", long]
    assert contents(samples)["2/2.jpg"] == b"new" and samples.columns["side"] == ["", "", "", "L", ""]


@pytest.mark.parametrize("count", [2, 11])
def test_shards_are_one_set_whose_subjects_come_from_the_members(tmp_path, count):
    shards = [f"part/{number}.{'zip' if number % 2 else 'tar'}" for number in range(count)]
    for shard in shards:
        pack(tmp_path / shard, [(name, f"{shard}/{name}".encode()) for name in NAMES])
    samples = read_samples(tmp_path)
    assert samples.paths == [f"{shard}/{name}" for shard in shards for name in NAMES]
    assert contents(samples) == {path: path.encode() for path in samples.paths}
    stored = label_images(tmp_path / "t.npz", [tuple(path.split("/")) for path in samples.paths], True)
    for found in (samples, read_samples(tmp_path, pattern=r"^(\w+)/"), stored):
        assert found.columns["subject"] == ["a", "a", "b"] * count
    with pytest.raises(EarsweepError, match="limit of 5 images"):
        read_samples(tmp_path, limit=5)


def test_archives_beside_loose_images_are_passed_over_with_a_warning(own_ears, caplog):
    pack(own_ears / "old.zip", NAMES)
    assert len(read_samples(own_ears)) == 12 and "old.zip) are passed over" in caplog.text


def test_a_stray_picture_does_not_stand_in_for_the_shards_beside_it(tmp_path):
    pack(tmp_path / "shard-0.tar", NAMES)
    (tmp_path / "preview.jpg").touch()
    with pytest.raises(EarsweepError, match=r"preview\.jpg.*shard-0\.tar.*Unpack"):
        read_samples(tmp_path, labelled=False)


def test_a_set_may_lie_beside_the_archive_that_it_came_from(own_ears):
    paths = read_samples(own_ears).paths
    pack(own_ears / "set.zip", [f"set/{path}" for path in paths])
    assert read_samples(own_ears).paths == paths


def test_links_in_a_tar_are_followed_inside_it(tmp_path):
    file = pack(tmp_path / "set.tar", ["a/1.jpg", os.fsdecode(b"caf\xe9/1.jpg")])
    links = {"a/2.jpg": "../b/1.jpg", "a/3.jpg": "../../a/1.jpg", "a/4.jpg": "4.jpg", "a/up": "..", "c": "b"}
    with tarfile.open(file, "a") as tar:
        for name, target in {"b/1.jpg": "./a/1.jpg", **links}.items():
            info = tarfile.TarInfo(name)
            info.type, info.linkname = tarfile.SYMTYPE if name in links else tarfile.LNKTYPE, target
            tar.addfile(info)
    assert contents(read_samples(file)) == {
        **dict.fromkeys(["a/1.jpg", "a/2.jpg", "b/1.jpg", "c/1.jpg"], b"a/1.jpg"),
        **dict.fromkeys(["a/3.jpg", "a/4.jpg"], "a link to a file that is not in its archive"),
        r"caf\xe9/1.jpg": b"caf?/1.jpg",
    }


def test_a_zips_faulty_members_are_skipped_with_their_reason(tmp_path):
    with zipfile.ZipFile(file := tmp_path / "set.zip", "w") as packed:
        packed.writestr("a/1.jpg", b"intact")
        packed.writestr("a/2.jpg", b"secret")
        packed.writestr("a/3.jpg", b"rare")
        packed.writestr("b\\XX.jpg", b"lzma", zipfile.ZIP_LZMA)
        packed.writestr("b/link.jpg", "../a/2.jpg")
        packed.filelist[1].flag_bits |= 1
        packed.filelist[2].compress_type = 9
        packed.filelist[4].external_attr = 0o120777 << 16
    file.write_bytes(file.read_bytes().replace(b"intact", b"broken").replace(b"XX.", "é.".encode()))
    found = contents(read_samples(file))
    assert "checksum" in found["a/1.jpg"] and "method 9" in found["a/3.jpg"] and found["b/é.jpg"] == b"lzma"
    assert "encrypted" in found["a/2.jpg"] and "encrypted" in found["b/link.jpg"]


def test_a_member_over_the_limit_is_not_read(archive, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 1000)
    found = contents(read_samples(pack(archive, [("a/1.jpg", bytes(1001)), "b/1.jpg"])))
    assert "larger than the limit" in found["a/1.jpg"] and found["b/1.jpg"] == b"b/1.jpg"


def test_an_archive_that_is_cut_anywhere_is_refused(archive):
    whole = pack(archive, NAMES).read_bytes()
    for length in range(0, 3072 + 512, 128) if archive.suffix == ".tar" else range(len(whole)):
        archive.write_bytes(whole[:length])
        with pytest.raises(EarsweepError, match="damaged or incomplete"):
            read_samples(archive)


@pytest.mark.parametrize("header", [b"?" * 512, bytes(512)])
def test_a_damaged_header_does_not_end_a_tar_in_silence(tmp_path, header):
    whole = (file := pack(tmp_path / "set.tar", NAMES)).read_bytes()
    file.write_bytes(whole[:2048] + header + whole[2560:])
    with pytest.raises(EarsweepError, match="byte 2,048"):
        read_samples(file)


def test_an_entry_that_swallows_a_zips_index_is_refused(tmp_path):
    data = bytearray((file := pack(tmp_path / "set.zip", NAMES)).read_bytes())
    data[data.index(b"PK\1\2") + 32] = 200  # the length of its comment
    file.write_bytes(data)
    with pytest.raises(EarsweepError, match="index is wrong"):
        read_samples(file)


@pytest.mark.parametrize("name", ["set.tar.gz", "set.TGZ", "set.tar"])
def test_a_compressed_tar_is_refused_with_the_remedy(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(pack(tmp_path / ".plain.tar", NAMES).read_bytes()))
    for data in (tmp_path / name, tmp_path):
        with pytest.raises(EarsweepError, match=r"compressed tar.*Decompress"):
            read_samples(data)


def test_an_empty_archive_is_refused(archive):
    with pytest.raises(EarsweepError, match="holds no images"):
        read_samples(pack(archive, []))


def test_an_archive_that_changes_or_vanishes_is_an_error_and_no_skipped_images(archive):
    samples = read_samples(pack(archive, NAMES))
    pack(archive, [("c/1.jpg", os.urandom(20_000)), *NAMES])
    with pytest.raises(EarsweepError, match="changed while it was read"):
        contents(samples)
    archive.unlink()
    with pytest.raises(EarsweepError, match="cannot be read"):
        contents(samples)


def test_a_manifest_may_name_members(archive):
    pack(archive, NAMES)
    names = [f"{archive.name}/{name}" for name in ("b/1.jpg", "gone.jpg")]
    (manifest := archive.with_suffix(".csv")).write_text("path\n./" + "\n".join(names))
    assert list(contents(read_samples(manifest, False)).values()) == [b"b/1.jpg", "not in its archive"]


def test_reports_find_pictures_in_archives_and_do_without_those_that_are_gone(own_ears, archive):
    expected = pictures(own_ears, ["001/1.jpg"], None)
    assert pictures(pack_folder(archive, own_ears), ["001/1.jpg", "gone.jpg"], None) == expected != {}
    assert len(pictures(archive.parent, [f"{archive.name}/001/1.jpg"], None)) == 1
    archive.write_bytes(b"?")
    assert pictures(archive, ["001/1.jpg"], None) == {}


def test_a_sweep_reads_an_archive_and_shows_its_pictures(own_ears, archive, job):
    earsweep.sweep(pack_folder(archive, own_ears), **job)
    assert "data:image/jpeg" in "".join(page.read_text() for page in job["out"].glob("*.html"))


def test_the_cleaned_manifest_of_an_archive_can_be_read_back(own_ears, tmp_path):
    need_weights("timm/resnet18.a1_in1k")
    result = earsweep.audit(pack_folder(tmp_path / "set.tar", own_ears), out=tmp_path / "audit")
    found = contents(read_samples(result.out / "cleaned.csv"))
    assert found and set(found.values()) <= set(contents(read_samples(own_ears)).values())

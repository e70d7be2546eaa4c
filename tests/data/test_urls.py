import pickle

import fsspec
import pytest

from earsweep import EarsweepError
from earsweep.core import limits
from earsweep.data import members
from earsweep.data.reading import read_samples
from earsweep.settings import parse
from tests.data.packing import contents, pack, pack_folder
from tests.data.s3 import s3  # noqa: F401

NAMES = ["a/1.jpg", "a/2 [x]#.jpg", "b/1.jpg"]


@pytest.fixture(params=["memory", "s3"])
def bucket(request):
    """A file system, and the URL of an empty folder in it."""
    if request.param == "s3":
        yield request.getfixturevalue("s3"), "s3://ears"
        return
    yield (system := fsspec.filesystem("memory")), "memory://ears"
    if system.exists("ears"):
        system.rm("ears", recursive=True)


def test_a_remote_folder_reads_as_one_on_disk_and_is_listed_anew(bucket, monkeypatch):
    system, url = bucket
    for name in (*NAMES, "a/.hidden.jpg", "../set-2/c/1.jpg"):
        system.pipe_file(f"{url}/set/{name}".replace("set/../", ""), name.encode())
    samples = read_samples(f"{url}/set")
    assert contents(samples) == {name: name.encode() for name in NAMES}
    assert (samples.source, samples.columns["subject"]) == (f"{url}/set", ["a", "a", "b"])
    assert samples.suits_processes(10**6) == url.startswith("s3")
    assert list(pickle.loads(pickle.dumps(samples.files))) == list(samples.files)
    assert contents(read_samples(f"{url}/set/a/1.jpg", False)) == {"1.jpg": b"a/1.jpg"}

    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 100)
    system.pipe_file(f"{url}/set/b/2.jpg", bytes(101))
    assert "larger than the limit" in contents(read_samples(f"{url}/set/"))["b/2.jpg"]
    assert len(read_samples(url, False)) == 5
    system.rm_file(f"{url}/set/b/1.jpg")
    with pytest.raises(EarsweepError, match=r"cannot read .*b/1\.jpg.*Finished work is kept"):
        contents(samples)


def test_remote_archives_read_as_on_disk_in_one_request_each(bucket, ears, tmp_path, monkeypatch):
    system, url = bucket
    for name in ("1.tar", "2.zip"):
        system.pipe_file(f"{url}/shards/{name}", pack_folder(tmp_path / name, ears).read_bytes())
        assert read_samples(f"{url}/shards/{name}").fingerprint == read_samples(ears).fingerprint
    requests, fetch = [], members.fetch
    monkeypatch.setattr(members, "fetch", lambda parts: requests.extend(parts) or fetch(parts))
    samples = read_samples(f"{url}/shards")
    assert contents(samples) == contents(read_samples(tmp_path)) and len(requests) == 2
    monkeypatch.setattr(members, "MERGED_BYTES", 10_000)
    assert contents(samples) == contents(read_samples(tmp_path)) and len(requests) > 6

    system.pipe_file(f"{url}/shards/1.tar", (tmp_path / "1.tar").read_bytes() + bytes(512))
    with pytest.raises(EarsweepError, match="changed while it was read"):
        contents(samples)


def test_what_cannot_be_listed_is_refused_with_its_cause(bucket, tmp_path):
    system, url = bucket
    system.pipe_file(f"{url}/set.csv", b"path\na.jpg")
    system.pipe_file(f"{url}/cut.tar", pack(tmp_path / "set.tar", NAMES).read_bytes()[:2048])
    system.pipe_file(f"{url}/text/a.txt", b"?")
    causes = {"set.csv": "on disk", "cut.tar": "no end marker", "gone": "no such file", "text": "no images"}
    for name, cause in causes.items():
        with pytest.raises(EarsweepError, match=cause):
            read_samples(f"{url}/{name}", False)


def test_a_failed_connection_is_an_error_and_no_skipped_image(bucket, tmp_path, monkeypatch):
    system, url = bucket
    system.pipe_file(f"{url}/loose/a/1.jpg", b"?")
    system.pipe_file(f"{url}/set.zip", pack(tmp_path / "set.zip", NAMES).read_bytes())
    listed = [read_samples(f"{url}/{name}") for name in ("loose", "set.zip")]

    def fail(*_, **__):
        raise ConnectionResetError("reset by peer")

    async def fail_later(*_, **__):
        fail()

    monkeypatch.setattr(
        type(system), *(("_cat_file", fail_later) if system.async_impl else ("cat_file", fail))
    )
    for samples in listed:
        with pytest.raises(EarsweepError, match="reset by peer"):
            contents(samples)
    with pytest.raises(EarsweepError, match="reset by peer"):
        read_samples(f"{url}/set.zip")


def test_a_missing_library_or_protocol_is_named(monkeypatch):
    def missing(*_, **__):
        raise ImportError("Install s3fs to access S3")

    monkeypatch.setattr(fsspec, "url_to_fs", missing)
    with pytest.raises(EarsweepError, match=r"pip install '\.\[s3\]'"):
        read_samples("s3://ears")
    with pytest.raises(EarsweepError, match="no protocol `s4`"):
        read_samples("s4://ears")


def test_only_a_setting_that_takes_urls_keeps_one(own_ears):
    assert parse.path_or_url("s3://ears/a") == "s3://ears/a" and parse.path_or_url(str(own_ears)) == own_ears
    assert read_samples(own_ears.as_uri()).source == own_ears
    with pytest.raises(ValueError, match="only the DATA of `embed`"):
        parse.path("s3://ears/a")


@pytest.mark.parametrize(
    ("data", "message"), [(b"PK\5\6" + bytes(18), "holds no images"), (b"PK", "File is not a zip file")]
)
def test_a_very_short_zip_is_explained_as_on_disk(bucket, data, message):
    system, url = bucket
    system.pipe_file(f"{url}/short.zip", data)
    with pytest.raises(EarsweepError, match=message):
        read_samples(f"{url}/short.zip")

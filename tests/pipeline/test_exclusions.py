"""Training images, skipped images and corrected labels, through every command that gives a figure."""

import json
import shutil
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.data.synthetic import write_ears
from tests.support import SMALL_FIT, metrics, read_csv

TRAIN = {"arch": "test_resnet", "random_weights": True, "size": 32, "epochs": 1, "orient": "none"}
HOG = {"model": "hog", "size": 32}


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """`all` has 16 people. `seen` has two of the four images of the first four, and `new` has the others."""
    root = tmp_path_factory.mktemp("home-of-kim")
    for file in sorted(write_ears(root / "all", 16, 4).glob("*/*")):
        name = "new" if int(file.parent.name) > 4 else "seen" if int(file.stem) < 3 else "later"
        (root / name / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / name / file.parent.name)
    lines = [
        f"all/{f.parent.name}/{f.name},{f.parent.name},{int(f.stem) > 2}\n" for f in root.glob("all/*/*")
    ]
    (root / "all.csv").write_text("path,subject,later\n" + "".join(sorted(lines)))
    earsweep.train(root / "seen", out=root / "net", validation=0, **TRAIN)
    earsweep.fit(root / "seen", out=root / "encoder", **SMALL_FIT)
    for name in ("all", "seen", "new", "later"):
        earsweep.embed(root / name, encoder=root / "encoder", out=root / f"{name}.npz")
    return root


@pytest.mark.parametrize("suffix", ["npz", "zarr", "mat", "parquet"])
def test_the_people_of_a_fit_are_left_out_and_counted(sets, tmp_path, suffix):
    shards = {"shard_rows": 20} if suffix == "parquet" else {}
    file = earsweep.embed(sets / "all", encoder=sets / "encoder", out=tmp_path / f"t.{suffix}", **shards).out
    result, fair = earsweep.evaluate(file), earsweep.evaluate(sets / "new.npz")
    assert (result.training.left_out, fair.training.left_out) == (16, 0)
    assert result.genuine == fair.genuine == 72 and result.auc == pytest.approx(fair.auc, abs=1e-3)


def test_every_command_on_templates_leaves_them_out(sets, tmp_path):
    file = sets / "all.npz"
    assert earsweep.sweep(file, out=tmp_path / "run").images == 48
    assert earsweep.calibrate(file, out=tmp_path / "site.json").people == 12
    earsweep.compare([f"a={file}", f"b={tmp_path / 'run'}"], out=tmp_path / "compared")
    assert json.loads((tmp_path / "compared/run.json").read_text())["people"] == 12
    assert "16 images" in (tmp_path / "run/report.html").read_text()
    audited = earsweep.audit(sets / "all", encoder=sets / "encoder", out=tmp_path / "audit")
    assert audited.eer["all"] == pytest.approx(earsweep.evaluate(file).eer, abs=1e-3)


def test_a_probe_is_left_out_if_its_person_was_learned_from_the_gallery(sets, tmp_path):
    for name in ("seen", "new"):
        earsweep.enrol(sets / f"{name}.npz", gallery=tmp_path / "g.npz")
    with pytest.raises(EarsweepError, match="fitted or trained on the people of 8 of these 8"):
        earsweep.evaluate(gallery=tmp_path / "g.npz", probes=sets / "later.npz")


def test_training_images_alone_give_a_figure_only_on_request_and_marked(sets, tmp_path):
    for command in (earsweep.evaluate, earsweep.sweep, earsweep.calibrate):
        with pytest.raises(EarsweepError, match="--include-training"):
            command(sets / "seen.npz", out=tmp_path / "x.json")
    for command in (earsweep.evaluate, earsweep.sweep):
        result = command(sets / "all.npz", include_training=True, out=(out := tmp_path / command.__name__))
        assert (result.training.included, result.training.left_out) == (16, 0)
        assert "too good" in (out / "report.html").read_text()


def test_a_checkpoints_people_are_left_out_of_images_stores_and_templates(sets, tmp_path):
    model = {"model": sets / "net/model.pt", "layers": "embedding"}
    fair = earsweep.sweep(sets / "new", out=tmp_path / "fair", **model)
    store = earsweep.extract(sets / "all", out=tmp_path / "s.zarr", **model)
    direct = earsweep.sweep(sets / "all", out=tmp_path / "a", **model)
    assert store.images == 64
    for result in (direct, earsweep.sweep(store.out, out=tmp_path / "b")):
        assert (result.images, result.training.left_out) == (48, 16)
        np.testing.assert_allclose(metrics(result), metrics(fair), atol=1e-3)
    assert len(read_csv(earsweep.scores(tmp_path / "a", out=tmp_path / "scores.csv"))) == 48 * 47 // 2
    file = earsweep.embed(sets / "all", model=model["model"], out=tmp_path / "t.npz").out
    assert earsweep.evaluate(file).training.left_out == 16


def test_a_filter_does_not_hide_that_a_person_was_trained_on(sets, tmp_path):
    job = {"data": sets / "all.csv", "where": "later=True", "model": sets / "net/model.pt"}
    assert earsweep.sweep(layers="embedding", out=tmp_path / "run", **job).training.left_out == 8
    assert earsweep.evaluate(earsweep.embed(out=tmp_path / "t.npz", **job).out).training.left_out == 8
    (labels := tmp_path / "l.csv").write_text((sets / "all.csv").read_text().replace("all/", ""))
    later = earsweep.sweep(sets / "all.npz", labels=labels, where="later=True", out=tmp_path / "templates")
    assert (later.images, later.training.left_out) == (24, 8)


def test_a_fit_without_labels_bars_nobody(sets, tmp_path):
    (flat := tmp_path / "flat").mkdir()
    for file in (sets / "seen").glob("*/*"):
        shutil.copy(file, flat / f"{'abcde'[int(file.parent.name)]}{'xyz'[int(file.stem)]}.jpg")
    encoder = earsweep.fit(flat, out=tmp_path / "encoder", **SMALL_FIT).out
    assert (
        earsweep.evaluate(earsweep.embed(sets / "seen", encoder=encoder, out=tmp_path / "t.npz").out).genuine
        == 4
    )


def test_further_training_validates_on_people_that_the_network_never_saw(sets, tmp_path):
    again = TRAIN | {"arch": sets / "net/model.pt", "random_weights": False}
    assert earsweep.train(sets / "seen", out=tmp_path / "a", validation=0.5, **again).trainings[0].eer is None


def test_an_encoder_and_its_templates_name_no_local_folder(sets, tmp_path):
    data = shutil.copytree(sets / "new", tmp_path / "home-of-kim/new")
    (data / "005/kim.jpg").write_bytes(b"x")
    result = earsweep.fit(data, model=sets / "net/model.pt", out=tmp_path / "encoder")
    again = TRAIN | {"arch": sets / "net/model.pt", "random_weights": False}
    model = earsweep.train(data, out=tmp_path / "net", **again).trainings[0].model
    assert [each.path for each in result.skipped] == ["005/kim.jpg"]
    for file in (*result.out.iterdir(), model):
        assert b"kim.jpg" not in file.read_bytes() and b"home-of" not in file.read_bytes()
    for source in (data, sets / "all.csv"):
        file = earsweep.embed(source, encoder=result.out, out=tmp_path / "t.npz", overwrite=True).out
        assert "home-of" not in str(np.load(file)["about"])


def test_absolute_paths_stay_out_of_a_template_file_and_still_find_its_rows(sets, tmp_path):
    files = sorted((sets / "new").glob("*/*"))
    manifest, pairs = tmp_path / "m.csv", tmp_path / "pairs.txt"
    manifest.write_text("path,subject\n" + "".join(f"{file},{file.parent.name}\n" for file in files))
    pairs.write_text("".join(f"{a} {b}\n" for a, b in pairwise(files)))
    file = earsweep.embed(manifest, encoder=sets / "encoder", out=tmp_path / "t.npz").out
    assert np.load(file)["paths"][0] == "005/1.jpg" and "home-of" not in str(dict(np.load(file)))
    assert earsweep.embed(manifest, encoder=sets / "encoder", out=file, update=True).images_reused == 48
    assert earsweep.evaluate(file, labels=manifest).eer == earsweep.evaluate(file).eer
    assert earsweep.evaluate(file, protocol=pairs).genuine == 36
    run = earsweep.sweep(manifest, out=tmp_path / "run", **HOG).out
    assert len(earsweep.compare([run, file], out=tmp_path / "compared").systems) == 2


@pytest.fixture
def broken(ears, tmp_path):
    """Six of its 60 images are cut short."""
    data = shutil.copytree(ears, tmp_path / "broken")
    for file in sorted(data.glob("*/1.jpg"))[:6]:
        file.write_bytes(file.read_bytes()[:200])
    return data


def test_no_figure_comes_from_a_set_that_lost_many_images(broken, tmp_path, job):
    store = earsweep.extract(broken, layers="act", **job | {"out": tmp_path / "s.zarr"}).out
    file = earsweep.embed(broken, **job | {"out": tmp_path / "t.npz"}).out
    commands = [
        (earsweep.sweep, broken, HOG),
        (earsweep.sweep, store, {}),
        (earsweep.sweep, file, {}),
        (earsweep.evaluate, file, {}),
        (earsweep.calibrate, file, {}),
        (earsweep.compare, [f"a={file}", f"b={file}"], {}),
        (earsweep.fit, broken, SMALL_FIT),
        (earsweep.train, broken, TRAIN),
    ]
    for number, (command, data, flags) in enumerate(commands):
        with pytest.raises(EarsweepError, match=r"6 of 60 images .* --max-skipped 0\.1 "):
            command(data, out=tmp_path / f"{number}.json", **flags)
        command(data, out=tmp_path / f"{number}.json", max_skipped=0.1, **flags)
    assert earsweep.scores(tmp_path / "0.json", out=tmp_path / "scores.csv").exists()


@pytest.mark.parametrize(
    ("rows", "zero", "is_given"), [(20, 5, True), (20, 6, False), (120, 6, True), (120, 7, False)]
)
def test_the_limit_is_five_images_and_a_twentieth(rows, zero, is_given):
    values = np.random.default_rng(0).normal(size=(rows + 40, 8))
    values[:zero] = 0
    subjects = [str(row // 4) for row in range(rows)] + [""] * 40  # these are no failures
    if is_given:
        assert len(earsweep.evaluate(templates=values, subjects=subjects).skipped) == zero + 40
    else:
        with pytest.raises(EarsweepError, match=f"{zero} of {rows} images"):
            earsweep.evaluate(templates=values, subjects=subjects)


@pytest.mark.parametrize("command", ["sweep", "report"])
def test_groups_follow_a_corrected_column(tmp_path, command):
    subjects = np.repeat(np.arange(40), 4)
    np.save(file := tmp_path / "x.npy", np.random.default_rng(0).normal(size=(160, 8)))
    job = {"labels": tmp_path / "l.csv", "by": "gender", "fmr": 0.01, "out": tmp_path / "run"}
    for few, many in ("fm", "mf"):
        job["labels"].write_text(
            "subject,gender\n" + "".join(f"{s},{few if s < 10 else many}\n" for s in subjects)
        )
        earsweep.report(job["out"]) if (few, command) == ("m", "report") else earsweep.sweep(file, **job)
    assert {line["group"]: line["genuine"] for line in read_csv(job["out"] / "groups.csv")} == {
        "m": "60",
        "f": "180",
    }


def test_a_table_tests_on_the_people_that_it_did_not_train_on(sets, tmp_path):
    job = {name: value for name, value in TRAIN.items() if name != "arch"} | {"rows": "resize", "repeats": 1}
    page = earsweep.table(
        sets / "seen", tests=[sets / "all", sets / "new"], archs=TRAIN["arch"], out=tmp_path, **job
    )
    with_seen, without = read_csv(tmp_path / "tables/trainings.csv")
    assert float(with_seen["auc"]) == pytest.approx(float(without["auc"]), abs=1e-3)
    assert "all: 16 images are of people whom the model learned from, and are left out" in page.read_text()


def test_an_encoder_that_lists_no_digests_still_knows_its_whole_set(sets, tmp_path):
    encoder = shutil.copytree(sets / "encoder", tmp_path / "encoder")
    record = json.loads((encoder / "encoder.json").read_text()) | {"skipped": []}
    del record["trained_on"]
    (encoder / "encoder.json").write_text(json.dumps(record))
    seen, later = (
        earsweep.embed(sets / n, encoder=encoder, out=tmp_path / f"{n}.npz").out for n in ("seen", "later")
    )
    assert earsweep.evaluate(later).genuine == 4
    with pytest.raises(EarsweepError, match="fitted or trained"):
        earsweep.evaluate(seen)


def test_a_run_whose_subjects_were_corrected_gives_no_figure(ears, tmp_path):
    lines = [f"{file},{file.parent.name}\n" for file in sorted(ears.glob("*/*"))]
    (manifest := tmp_path / "m.csv").write_text("path,subject\n" + "".join(lines))
    runs = [earsweep.sweep(manifest, model=name, size=32, out=tmp_path / name).out for name in ("hog", "lbp")]
    manifest.write_text(manifest.read_text().replace(",001\n", ",002\n", 1))
    for command in (
        partial(earsweep.fuse, out=tmp_path / "a"),
        partial(earsweep.compare, out=tmp_path / "b"),
    ):
        with pytest.raises(EarsweepError, match="`subject` has changed"):
            command(runs)
    with pytest.raises(EarsweepError, match="`subject` has changed"):
        earsweep.report(runs[0])

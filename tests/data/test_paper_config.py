import pytest

import earsweep
from earsweep.jobs import study
from earsweep.store.run import RunFolder
from earsweep.store.summaries import FusionFolder
from tests.support import ROOT, read_csv


@pytest.mark.plots
def test_the_lower_half_of_table_three_fuses_early_layers_of_both_networks(ears, tmp_path, monkeypatch):
    monkeypatch.setattr(study, "SHALLOW_CNN", 5000)  # the test network is smaller than the real limit
    models = {"cnns": "test_resnet", "vits": "test_vit", "handcrafted": "hog", "random_weights": True}
    earsweep.run(ROOT / "configs/paper.yaml", data=ears, size=32, norms="channel", out=tmp_path, **models)
    rows = [
        row
        for name in ("test_resnet", "test_vit")
        for row, _ in RunFolder(tmp_path / "runs" / name).all_rows()
    ]
    limits = {"test_resnet": 5000, "test_vit": rows[-1].learnables * 0.51}
    early = [(row.model, row.layer) for row in rows if row.learnables <= limits[row.model]]
    searched = FusionFolder(tmp_path / "fusions/test_resnet+test_vit-shallow").record()["candidates"]
    assert [(row["model"], row["layer"]) for row in searched] == early and len(early) < len(rows)
    (upper,), (lower,) = (read_csv(tmp_path / f"tables/{name}.csv") for name in ("table-3", "table-3-small"))
    assert {("test_resnet", lower["cnn_layer"]), ("test_vit", lower["vit_layer"])} <= set(early)
    assert upper["with_handcrafted_eer"] and lower["with_handcrafted_eer"]

"""`train --fit` keeps the encoder of the fine-tuned or of the untrained network, whichever is better."""

import pytest
import torch

import earsweep
from earsweep import EarsweepError
from earsweep.data.synthetic import write_ears
from earsweep.encoder.fitting import FitJob
from earsweep.features.models import load_network
from earsweep.training.loop import Trainer
from tests.support import call


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """Ears, and a network that counts as pretrained since its weights come from a file."""
    home = tmp_path_factory.mktemp("pretrained")
    torch.save(load_network("test_resnet", None, True).module.state_dict(), home / "own.pth")
    given = {"weights": home / "own.pth", "size": "48x32", "orient": "none", "device": "cpu"}
    return write_ears(home / "ears", 20, 12), given


def train(pretrained, out, **settings):
    data, given = pretrained
    job = {"arch": "test_resnet", "batch": 16, "epochs": 1, "validation": 0.2, "fit": True} | given | settings
    return earsweep.train(data, out=out, **job).trainings[0]


def set_stem_bias(value):
    """Make an epoch that sets the bias of all the stem's channels but one. At -100 they are dead."""

    def epoch(self, *_):
        self._task.network.module.backbone.bn1.bias.data[1:] = value
        return 1.0

    return epoch


def test_a_training_that_does_harm_gives_the_encoder_of_fit(pretrained, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Trainer, "epoch", set_stem_bias(-100))
    data, given = pretrained
    training = train(pretrained, tmp_path / "t")
    encoder, plain = training.encoder, earsweep.fit(data, model="test_resnet", out=tmp_path / "e", **given)
    assert (encoder.encoder, encoder.held_out) == (plain.encoder, plain.held_out)
    outcome = encoder.fine_tuning
    assert not outcome["kept"] and outcome["auc"] < outcome["untrained_auc"] != plain.held_out["auc"]
    assert "did not beat" in caplog.text and "did not beat" in (encoder.out / "card.md").read_text()

    written = (encoder.out / "weights.safetensors").stat().st_mtime_ns
    flags = [f"--{name}={value}" for name, value in given.items()]
    flags += ["--arch=test_resnet", "--batch=16", "--epochs=1", "--validation=0.2", "--fit"]
    assert "Fine-tuning did not beat" in call("train", data, *flags, "--out", tmp_path / "t").output
    assert (encoder.out / "weights.safetensors").stat().st_mtime_ns == written
    with pytest.raises(EarsweepError, match="holds the untrained network's encoder"):
        earsweep.fit(data, model=training.model, out=encoder.out)


def test_a_training_that_helps_is_kept_and_both_are_measured_on_the_same_people(
    pretrained, tmp_path, monkeypatch
):
    measured, run = [], FitJob.run
    monkeypatch.setattr(FitJob, "run", lambda *given: measured.append(run(*given)) or measured[-1])
    weights = torch.load(pretrained[1]["weights"])
    weights["bn1.bias"][1:] = -100
    torch.save(weights, tmp_path / "dead.pth")
    monkeypatch.setattr(Trainer, "epoch", set_stem_bias(0))
    training = train(pretrained, tmp_path / "t", weights=tmp_path / "dead.pth")
    tuned, untrained = (each.record for each in measured)
    assert tuned["trained_on"] == untrained["trained_on"] and untrained["held_out"]["genuine"] == 4 * 66
    aucs = {"auc": tuned["held_out"]["auc"], "untrained_auc": untrained["held_out"]["auc"]}
    assert training.encoder.fine_tuning == aucs | {"kept": True} and aucs["auc"] > aucs["untrained_auc"]
    plain = earsweep.fit(pretrained[0], model=training.model, device="cpu", out=tmp_path / "e")
    assert training.encoder.encoder == plain.encoder and plain.fine_tuning is None


def test_with_nobody_held_out_it_says_that_nothing_was_compared(pretrained, tmp_path, caplog):
    assert train(pretrained, tmp_path, validation=0).encoder.fine_tuning is None
    assert "unknown whether fine-tuning beat" in caplog.text

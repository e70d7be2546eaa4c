"""The encoder folder: `encoder.json`, and every tensor in `weights.safetensors`."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from earsweep.alignment.orient import Orienter
from earsweep.core.errors import EarsweepError
from earsweep.data.samples import Samples
from earsweep.encoder.graph import Branch, EncoderGraph
from earsweep.encoder.heads import HEADS
from earsweep.features.blueprints import rebuild, stored_weights, uses_transformers
from earsweep.features.capture import TracedNetwork
from earsweep.features.layer import Layer
from earsweep.features.network import Preprocessing
from earsweep.features.renamed_layers import (
    expose_attention,
    layer_by_signature,
    layer_by_tensors,
    signatures,
)
from earsweep.features.weights import split_weights
from earsweep.store.atomic import atomic_write
from earsweep.store.fingerprint import file_fingerprint, fingerprint
from earsweep.store.folder import OutputFolder, Record

WEIGHTS = "weights.safetensors"
CARD = "card.md"
_DEFINING = ("models", "orienter", "preprocessing")  # with the weights, all that a template depends on


@dataclass(frozen=True)
class EncoderBundle:
    """An encoder in memory: its graph, the preprocessing that its inputs need, and its `encoder.json`."""

    graph: EncoderGraph
    preprocessing: Preprocessing
    orienter: Orienter | None
    record: Record

    def training_digests(self, samples: Samples) -> set[str]:
        """Return the digests of the images that it learned from. A `trained_set` is told only as a whole."""
        known = self.record["trained_set"]
        if known and known["images"] == len(samples) and known["fingerprint"] == set_fingerprint(samples):
            return set(samples.digests.values())
        return set(self.record["trained_on"].split())

    def require_quality(self) -> None:
        if not self.graph.has_quality:
            raise EarsweepError(
                "This encoder lacks the mean of its training images' features, which quality needs. "
                "Make one with `fit`, which needs no labels."
            )


def set_fingerprint(samples: Samples) -> str:
    """Return a digest of a set's images and their people."""
    return fingerprint([samples.fingerprint, samples.persons])


def _model_entry(branch: Branch) -> Record:
    """Describe one network and its heads. Options that are off are left out, also of the fingerprint."""
    network = branch.model.network
    entry: Record = {"network": network.config, "heads": [head.config for head in branch.heads]}
    if branch.mirror_sum:
        entry["mirror_sum"] = True
    if branch.turn:
        entry["turn"] = branch.turn
    if uses_transformers(network):
        entry["signatures"] = signatures(branch.model, [head.layer for head in branch.heads])
    return entry


class EncoderFolder(OutputFolder):
    format = "earsweep encoder"
    version = 3
    marker = "encoder.json"
    contents = (WEIGHTS, CARD, "skipped.csv")

    def migrated(self, record: Record) -> Record:
        """Fill in what an older encoder lacks, except in the entries that its fingerprint covers.

        One that lists no digests of its labelled images gets a `trained_set`: their count and fingerprint.
        """
        if not record.get("complete"):
            return record
        trained_set = None
        if "trained_on" not in record and "projection" in record and record["subjects"]:
            images = record["images"] + len(record["skipped"])
            trained_set = {"images": images, "fingerprint": record["identity"]["images_fingerprint"]}
        if record["held_out"]:
            record["held_out"].setdefault("accept_rates", [])
        lacking = {"card": None, "trained_on": "", "ear_crops": None, "fine_tuning": None}
        return lacking | record | {"trained_set": trained_set}

    def _fingerprint(self, record: Record) -> str:
        return fingerprint([file_fingerprint(self.path / WEIGHTS), *(record.get(key) for key in _DEFINING)])

    def save(self, encoder: EncoderBundle) -> None:
        """Write the weights and `encoder.json`, with the encoder's `record`, and mark the folder complete."""
        graph, orienter = encoder.graph, encoder.orienter
        states = {"projection": graph.projection.state_dict()} if graph.projection else {}
        for number, branch in enumerate(graph.branches):
            states[f"model.{number}"] = stored_weights(branch.model.network)
            states |= {f"head.{number}.{index}": head.state_dict() for index, head in enumerate(branch.heads)}
        tensors = {}
        if orienter:
            states["orienter"] = orienter.truncated.model.network.module.state_dict()
            tensors["orientation"] = orienter.axis
            if orienter.margin:
                tensors["orientation_margin"] = torch.tensor(orienter.margin, dtype=torch.float64)
        for prefix, state in states.items():
            tensors |= {f"{prefix}.{name}": value for name, value in state.items()}
        with atomic_write(self.path / WEIGHTS) as file:
            file.write(safetensors.torch.save({k: v.cpu().contiguous().clone() for k, v in tensors.items()}))
        self.update(
            models=[_model_entry(branch) for branch in graph.branches],
            orienter=orienter and orienter.truncated.model.network.config,
            preprocessing=encoder.preprocessing.named | {"sizes": graph.sizes},
            **encoder.record,
        )
        self.update(fingerprint=self._fingerprint(self.record()), complete=True)

    def valid_record(self) -> Record | None:
        """Return the contents of `encoder.json`, or None if the encoder is unfinished or damaged."""
        record = self.record()
        valid = record["complete"] and record.get("fingerprint") == self._fingerprint(record)
        return record if valid else None

    def _layer(self, model: TracedNetwork, name: str, entry: Record) -> Layer:
        """Find a head's layer, which this version of transformers may know by another name."""
        if not uses_transformers(model.network):
            return model.layer(name)
        known = entry.get("signatures")  # version 1 has none
        layer = layer_by_signature(model, name, known[name]) if known else layer_by_tensors(model, name)
        if layer is None:
            raise EarsweepError(
                f"{self.path}: under this version of transformers, no layer of {model.name} computes what "
                f"`{name}` did. Use the version that it was fitted under, or fit it again."
            )
        return layer

    def load(self, modules: Sequence[Any] = ()) -> EncoderBundle:
        """Load the encoder. `modules` stand in, in order, for networks that were given as Python objects."""
        if (record := self.valid_record()) is None:
            raise EarsweepError(
                f"{self.path}: the encoder is unfinished or damaged. Run its `fit` command again."
            )
        tensors = safetensors.torch.load_file(self.path / WEIGHTS)
        spare = list(modules)
        branches = []
        for number, entry in enumerate(record["models"]):
            config = entry["network"]
            module = None
            if config["blueprint"] is None:
                if not spare or not isinstance(spare[0], nn.Module):
                    raise EarsweepError(
                        f"{self.path}: was fitted on a Python module, {config['name']}, and holds its "
                        "weights but no code. Pass such a module as `model`."
                    )
                module = copy.deepcopy(spare.pop(0)).to("cpu")
            weights = split_weights(tensors, f"model.{number}.")[0]
            network = rebuild(config, weights, self.path, module=module)
            if uses_transformers(network):
                expose_attention(network.module)
            model = TracedNetwork(network)
            heads = []
            for index, head in enumerate(entry["heads"]):
                buffers = split_weights(tensors, f"head.{number}.{index}.")[0]
                heads.append(HEADS[head["kind"]](self._layer(model, head["layer"], entry), head, buffers))
            branches.append(Branch(model, heads, entry.get("mirror_sum", False), entry.get("turn", 0)))

        orienter = projection = None
        margin = float(tensors.get("orientation_margin", 0.0))
        if record["orienter"]:
            network = rebuild(record["orienter"], split_weights(tensors, "orienter.")[0], self.path)
            orienter = Orienter(network, tensors["orientation"], margin)
        if "projection.weight" in tensors:
            projection = linear(tensors["projection.weight"], tensors["projection.bias"])
        named = {name: value for name, value in record["preprocessing"].items() if name != "sizes"}
        preprocessing = Preprocessing(**named, axis=tensors.get("orientation"), margin=margin)
        return EncoderBundle(EncoderGraph(branches, projection).eval(), preprocessing, orienter, record)


def linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    """Make a frozen fp32 linear layer of these values, without drawing random numbers."""
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight = nn.Parameter(weight.float(), requires_grad=False)
    layer.bias = nn.Parameter(bias.float(), requires_grad=False)
    return layer

"""Everything that a stored result depends on. A folder resumes only under the same identity.

Each is stored as one flat JSON object.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from earsweep.core.size import Size, stored_size

# Keys that are stored only where their option is used, so that their absence must be compared too.
OPTIONAL_KEYS = ("bit_depth", "same", "different")


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Base of the identities, which converts them to and from JSON."""

    details: Mapping[str, Any] = field(default_factory=dict)  # further keys, which are compared but not read

    def to_json(self) -> dict[str, Any]:
        """Flatten to a JSON object. A None is left out, unless it must differ from an earlier value."""
        nullable = {"size", "map", "finalists"} | ({"segmenter"} if getattr(self, "map", None) else set())
        named = {name: value for name, value in vars(self).items() if value is not None or name in nullable}
        return dict(named.pop("details")) | named

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Read a stored identity. Keys that are not fields go to `details`."""
        names = {entry.name for entry in fields(cls)}
        details = {name: value for name, value in stored.items() if name not in names}
        known = {name: stored[name] for name in names & stored.keys()}
        if known.get("size"):
            known["size"] = stored_size(known["size"])
        return cls(**known, details=details)


def merge_fields(*parts: Identity, **details: Any) -> dict[str, Any]:
    """Merge the fields of several identities into keywords for the identity that extends them."""
    merged = {name: value for part in parts for name, value in vars(part).items()}
    inherited = {key: value for part in parts for key, value in part.details.items()}
    return merged | {"details": inherited | details}


@dataclass(frozen=True, kw_only=True)
class ModelIdentity(Identity):
    """Everything that a model's activations depend on, apart from the pixels."""

    model: str
    random_weights: bool
    size: Size | None = None
    weights_fingerprint: str | None = None


@dataclass(frozen=True, kw_only=True)
class PreprocessingIdentity(Identity):
    """Everything that the aligned pixels depend on, apart from the images."""

    align: str
    orient: str
    map: str | None = None
    segmenter: str | None = None  # set if earsweep made the masks
    eye_ratio: float | None = None
    bit_depth: int | None = None


@dataclass(frozen=True, kw_only=True)
class InputIdentity(ModelIdentity, PreprocessingIdentity):
    """Everything that a sweep's activations depend on. These three fields are None for a template file."""

    precision: str | None = None
    layers: Sequence[str] | None = None
    images_fingerprint: str | None = None


@dataclass(frozen=True, kw_only=True)
class RunIdentity(InputIdentity):
    """Everything that a sweep's rows depend on."""

    norms: Sequence[str]
    protocol: str
    same: Sequence[str] | None = None
    different: Sequence[str] | None = None
    centre: bool = False
    finalists: int | None = None  # per norm, under `--screen`
    pairs_fingerprint: str | None = None  # set once the unusable images are known

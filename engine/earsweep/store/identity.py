"""Everything that a stored result depends on. A folder resumes only under the same identity.

Each is stored as one flat JSON object.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class Identity:
    details: Mapping[str, Any] = field(default_factory=dict)  # further keys, which are compared but not read

    def to_json(self) -> dict[str, Any]:
        """A key whose value is None is left out, unless None must differ from an earlier value."""
        kept = {"size", "map", "finalists"} | ({"segmenter"} if getattr(self, "map", None) else set())
        named = {name: value for name, value in vars(self).items() if value is not None or name in kept}
        return dict(named.pop("details")) | named

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        names = {entry.name for entry in fields(cls)}
        details = {name: value for name, value in stored.items() if name not in names}
        return cls(**{name: stored[name] for name in names & stored.keys()}, details=details)


def merge_fields(*parts: Identity, **details: Any) -> dict[str, Any]:
    """The fields of some identities, as keywords for the identity that extends them."""
    merged = {name: value for part in parts for name, value in vars(part).items()}
    return merged | {
        "details": {key: value for part in parts for key, value in part.details.items()} | details
    }


@dataclass(frozen=True, kw_only=True)
class ModelIdentity(Identity):
    """What a model's layers depend on, beside the pixels."""

    model: str
    random_weights: bool
    size: int | None = None
    weights_fingerprint: str | None = None


@dataclass(frozen=True, kw_only=True)
class PreprocessingIdentity(Identity):
    """What the aligned pixels depend on, beside the images."""

    align: str
    orient: str
    map: str | None = None
    segmenter: str | None = None  # set if earsweep made the masks
    eye_ratio: float | None = None


@dataclass(frozen=True, kw_only=True)
class InputIdentity(ModelIdentity, PreprocessingIdentity):
    """What a sweep's activations depend on. A template file has none of these three."""

    precision: str | None = None
    layers: Sequence[str] | None = None
    images_fingerprint: str | None = None


@dataclass(frozen=True, kw_only=True)
class RunIdentity(InputIdentity):
    """What a sweep's rows depend on."""

    norms: Sequence[str]
    protocol: str
    centre: bool = False
    finalists: int | None = None  # per norm, under `--screen`
    pairs_fingerprint: str | None = None  # known once the unusable images are

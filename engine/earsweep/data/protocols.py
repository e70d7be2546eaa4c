"""Protocols, which define the pairs of samples that are compared."""

import logging
from collections.abc import Sequence

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.data.labels import plain_values
from earsweep.data.pair_lists import NAMED, UERC_2023, list_files, read_pairs
from earsweep.data.pairs import AllPairs, FirstSecond, ListedPairs, Protocol, joint_codes
from earsweep.data.samples import Samples
from earsweep.settings.shared import ProtocolSettings

log = logging.getLogger(__name__)


def column_values(cells: Sequence[str] | np.ndarray, name: str) -> tuple[list[str], np.ndarray]:
    """Return a column's distinct values, sorted, and each sample's index among them. Unknown is ""."""
    spelled = cells if name in ("path", "subject", "person") else plain_values([*map(str, cells)], name)
    values, codes = np.unique(spelled, return_inverse=True)
    return values.tolist(), codes


def _codes(samples: Samples, name: str) -> np.ndarray:
    """Number a column's values. An unknown one neither agrees with another nor differs, and gets -1."""
    values, codes = column_values(samples.persons if name == "person" else samples.column(name), name)
    if values[0]:
        return codes
    blank = np.flatnonzero(codes == 0)
    log.warning("%d image(s) have no %s, and are in no pair: %s", len(blank), name, samples.paths[blank[0]])
    return codes - 1


def _unmasked(name: str, samples: Samples) -> Protocol:
    if name == "all-pairs":
        return AllPairs(samples.subjects)
    if name == "first-second":
        return FirstSecond(samples.subjects)
    if list_files(name):
        return ListedPairs(samples.subjects, read_pairs(name, samples))
    if name == UERC_2023:
        raise EarsweepError(
            f"--protocol {name}: is for `evaluate`. Give it the templates that `embed` writes."
        )
    remedy = f"Use {', '.join(NAMED)}, or a CSV with path_a and path_b."
    raise EarsweepError(f"--protocol {name}: no such protocol or file. {remedy}")


def read_protocol(
    name: str, samples: Samples, same: Sequence[str] = (), different: Sequence[str] = ()
) -> Protocol:
    """Return the pairs of `name`, one of `NAMED` or a list's path, that agree and differ in those columns."""
    protocol = _unmasked(name, samples)
    if not (same or different):
        return protocol
    apart = [_codes(samples, column) for column in different]
    shared = [_codes(samples, column) for column in same] + [np.minimum(codes, 0) for codes in apart]
    return protocol.masked(joint_codes(shared), apart)


def usable_protocol(settings: ProtocolSettings, samples: Samples) -> Protocol:
    """Return the pairs that the settings name. Raise unless they have both classes."""
    protocol = read_protocol(settings.protocol, samples, settings.same, settings.different)
    name = protocol_text(settings.protocol, settings.same, settings.different)
    require_both_classes(protocol, name, samples)
    return protocol


def protocol_text(name: str, same: Sequence[str] | None, different: Sequence[str] | None) -> str:
    """Name a protocol with its masks, as in `all-pairs, same side`."""
    masks = [f"same {column}" for column in same or ()]
    masks += [f"different {column}" for column in different or ()]
    return ", ".join([name, *masks])


def require_both_classes(protocol: Protocol, name: str, samples: Samples) -> None:
    """Raise unless the protocol has both genuine and impostor pairs."""
    subjects = len(set(samples.columns["subject"]))
    found = f"({len(samples)} usable images of {subjects} subjects, protocol {name})"
    needs = {"genuine": "two images of one subject", "impostor": "images of two subjects"}
    for kind, need in needs.items():
        if not protocol.count(genuine=kind == "genuine"):
            raise EarsweepError(f"{samples.source}: there is no {kind} pair {found}. An EER needs {need}.")

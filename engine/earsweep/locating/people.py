"""Group a photograph's ears and eyes into people, by the proportions of an upright head."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

from earsweep.locating.heads import EAR, EYE
from earsweep.locating.locator import Detection

Person = list[Detection]

# Lengths are in units of an ear's height.
EYE_UNITS = 1.5  # a unit, in sides of an eye's box
MAX_SCALE = {(EYE, EYE): 1.6, (EAR, EYE): 2.2, (EAR, EAR): 1.7}  # between two of a head's estimates of it
MAX_DISTANCE = {(EYE, EYE): 2.0, (EAR, EYE): 2.9, (EAR, EAR): 4.2}
MARGIN = 1.2  # by which a person with nothing of the wanted kind has to be larger, to count as the largest


def _unit(found: Detection) -> float:
    if found.kind == EAR:
        return max(found.width, found.height)
    return EYE_UNITS * math.sqrt(found.width * found.height)


def head_size(person: Person) -> float:
    """Return the unit that the eyes give or the ears, whichever is larger: hair hides parts of ears."""
    return max(
        fmean(_unit(each) for each in person if each.kind == kind) for kind in {p.kind for p in person}
    )


def _distance(first: Detection, second: Detection) -> float:
    """Return how far apart two detections are, or infinity if they cannot be of one head."""
    first, second = sorted((first, second))  # an ear comes first
    small, large = sorted((_unit(first), _unit(second)))
    across, down = second.x - first.x, second.y - first.y
    distance = math.hypot(across, down) / ((small + large) / 2)
    kinds = first.kind, second.kind
    is_plausible = large < MAX_SCALE[kinds] * small and distance < MAX_DISTANCE[kinds]
    is_plausible &= abs(down) < max(abs(across), large * (kinds == (EAR, EYE)))
    if first.kind == EAR:  # the rest of a head lies on the right of its right ear, as the camera sees it
        is_plausible &= (across < 0) == first.is_left and (
            second.kind == EYE or first.is_left != second.is_left
        )
    return distance if is_plausible else math.inf


def _can_join(person: Person) -> bool:
    """Tell whether detections can make one head: an ear of each side at most, and a pair of eyes."""
    sides = [each.is_left for each in person if each.kind == EAR]
    eyes = [each for each in person if each.kind == EYE]
    is_pair = len(eyes) < 2 or (len(eyes) == 2 and math.isfinite(_distance(*eyes)))
    return is_pair and len(set(sides)) == len(sides)


def _with_paired_eyes(person: Person) -> Person:
    """Give two eyes their sides by where they lie, and the mean of their sizes, which is steadier."""
    eyes = sorted(each for each in person if each.kind == EYE)
    if len(eyes) < 2:
        return person
    side = fmean(math.sqrt(each.width * each.height) for each in eyes)
    paired = [each._replace(width=side, height=side, is_left=each is eyes[1]) for each in eyes]
    return [each for each in person if each.kind == EAR] + paired


def people(found: Sequence[Detection], wanted: int) -> list[Person]:
    """Return each person's detections of the wanted kind, which may be none. The largest person is first."""
    groups = {each: [each] for each in found}
    links = sorted((_distance(*pair), pair) for pair in combinations(found, 2))
    for distance, (first, second) in links:
        joined = groups[first] + groups[second]
        if math.isfinite(distance) and groups[first] is not groups[second] and _can_join(joined):
            groups |= dict.fromkeys(joined, joined)
    persons = [*map(_with_paired_eyes, {id(group): group for group in groups.values()}.values())]
    own = [sorted(each for each in person if each.kind == wanted) for person in persons]
    sizes = [head_size(person) / (1 if some else MARGIN) for person, some in zip(persons, own, strict=True)]
    return [some for _, some in sorted(zip(sizes, own, strict=True), reverse=True)]

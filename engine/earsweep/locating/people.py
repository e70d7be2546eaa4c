"""Group a photograph's ears and eyes into people, by the proportions of an upright head."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

from earsweep.locating.heads import EAR, EYE
from earsweep.locating.locator import Detection

Person = list[Detection]

# Lengths are in units of an ear's height, which is about the distance between the eyes.
EYE_UNITS = 1.8  # of a unit in the side of an eye's box
MAX_SCALE = 1.9  # between two of a head's estimates of that unit; hair hides parts of ears
MAX_DISTANCE = {(EYE, EYE): 1.5, (EAR, EYE): 2.2, (EAR, EAR): 3.7}
MARGIN = 1.2  # by which a person with nothing of the wanted kind has to be larger, to count as the largest


def _unit(found: Detection) -> float:
    return max(found.width, found.height) * (EYE_UNITS if found.kind == EYE else 1)


def head_size(person: Person) -> float:
    return fmean(map(_unit, person))


def _distance(first: Detection, second: Detection) -> float:
    """Return how far apart two detections are, or infinity if they cannot be of one head."""
    first, second = sorted((first, second))  # an ear comes first
    small, large = sorted((_unit(first), _unit(second)))
    across, down = second.x - first.x, second.y - first.y
    distance = math.hypot(across, down) / ((small + large) / 2)
    is_plausible = large < MAX_SCALE * small and distance < MAX_DISTANCE[first.kind, second.kind]
    if first.kind == EAR:  # the rest of a head lies on the right of its right ear, as the camera sees it
        is_plausible &= (across < 0) == first.is_left
    if first.kind == second.kind:
        is_plausible &= abs(down) < abs(across) and (first.kind == EYE or first.is_left != second.is_left)
    return distance if is_plausible else math.inf


def _can_join(person: Person) -> bool:
    """Tell whether detections make one head: two of a kind at most, which lie as a pair does."""
    for kind in (EAR, EYE):
        own = [each for each in person if each.kind == kind]
        if len(own) > 2 or (len(own) == 2 and math.isinf(_distance(*own))):
            return False
    return True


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

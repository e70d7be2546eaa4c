"""A row while its tiles are counted. Its state can be saved, and the states of several workers add up."""

import logging
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import astuple

import numpy as np
import torch
from torch import Tensor

from earsweep.allpairs.plan import Plan
from earsweep.allpairs.steps import Item
from earsweep.core import tuning
from earsweep.core.device import to_device, to_host
from earsweep.scoring.comparator import template_dtype
from earsweep.scoring.ranks import RankLayout, Ranks
from earsweep.scoring.reducers import TrialScores
from earsweep.scoring.tally import Tally
from earsweep.scoring.tiles import Tile
from earsweep.store.fingerprint import fingerprint
from earsweep.store.run import RunFolder

log = logging.getLogger(__name__)

State = dict[str, np.ndarray]

SAVING_SHARE = 0.03  # of the time, at most, goes to saving
# How each array of two states is merged. The others come from the mixed tiles, and are equal in all states.
MERGED = {
    "done": np.logical_or,
    "slots": np.add,
    "sums": np.add,
    "trial_scores": np.fmax,
    "rivals": np.add,
    "cut_rivals": np.logical_or,
}


def merge(total: State, part: State) -> None:
    """Add the counts of other tiles to `total`."""
    for name in MERGED.keys() & part.keys():
        MERGED[name](total[name], part[name], out=total[name])


class UnfinishedRow:
    """A reducer that holds all that a row keeps of its tiles."""

    def __init__(self, plan: Plan, tiles: Sequence[Tile], trials: int, layout: RankLayout | None) -> None:
        backend = plan.backend
        ranks = Ranks(layout, backend.device) if layout else None
        self.tally = Tally(
            plan.protocol.count(True), plan.protocol.count(False), plan.sort_batch, backend, ranks
        )
        self.trials = TrialScores(trials, backend.device)
        self.done = np.zeros(len(tiles), bool)
        self.after_impostor_tile: Callable[[], None] = lambda: None
        self._numbers = {tile: number for number, tile in enumerate(tiles)}

    def add(self, tile: Tile, scores: Tensor) -> None:
        self.trials.add(tile, scores)
        self.tally.add(tile, scores)
        self.done[self._numbers[tile]] = True
        if not tile.mixed:
            self.after_impostor_tile()

    def _tensors(self) -> dict[str, Tensor]:
        counter, ranks = self.tally.counter, self.tally.ranks
        tensors = {"genuine": counter.marks, "slots": counter.slots, "sums": counter.sums}
        if ranks:
            tensors |= {"own": ranks.own, "rivals": ranks.rivals, "cut_rivals": ranks.cut_rivals}
        return tensors | {"trial_scores": self.trials.scores}

    def state(self) -> State:
        """Return the state on the host. It must include all mixed tiles."""
        self.tally.flush()
        tensors = self._tensors()
        return dict(zip(tensors, to_host(*tensors.values()), strict=True)) | {"done": self.done}

    def restore(self, state: State) -> None:
        """Take over a state, or only some of its arrays."""
        for name, tensor in self._tensors().items():
            if name in state:
                tensor.copy_(to_device(torch.from_numpy(state[name]), tensor.device))
        self.done |= state.get("done", False)
        self.tally.found = len(state["genuine"])


class Checkpoints:
    """Saves the states of a plan's unfinished rows in a run folder. They hold for the same tiles only."""

    def __init__(self, folder: RunFolder, plan: Plan) -> None:
        self._folder = folder
        self._plan = plan
        self._due = time.monotonic() + tuning.CHECKPOINT_SECONDS

    def _tiling(self, item: Item) -> str:
        """Identify how the item's scores are computed. Scores from codes lack the bias of plain fp16 sums."""
        backend = self._plan.backend
        codes = ["codes"] * (template_dtype(item.comparator, backend) == torch.float16)
        return fingerprint([str([*map(astuple, self._plan.blocks)]), backend.device.type, *codes])

    def load(self, item: Item) -> State | None:
        if (state := self._folder.load_unfinished(item.rows[0])) is None:
            return None
        if state.pop("tiling", None) != self._tiling(item):
            log.info("An unfinished row starts again, since another --memory or --device changes its tiles.")
            return None
        log.info("Resuming a row: %d of its %d tiles are reused.", state["done"].sum(), len(state["done"]))
        return state

    def save(self, item: Item, state: State) -> None:
        start = time.monotonic()
        self._folder.save_unfinished(item.rows[0], state | {"tiling": np.array(self._tiling(item))})
        end = time.monotonic()
        self._due = end + max(tuning.CHECKPOINT_SECONDS, (end - start) / SAVING_SHARE)

    def follow(self, item: Item, row: UnfinishedRow) -> None:
        """Restore the row if it was saved, and have it saved from time to time once it takes long."""
        if state := self.load(item):
            row.restore(state)
        self._due = max(self._due, time.monotonic() + tuning.CHECKPOINT_SECONDS)
        own = weakref.proxy(row)  # a cycle would keep its memory beyond its use

        def save_if_due() -> None:
            if time.monotonic() >= self._due and not own.done.all():
                self.save(item, own.state())

        row.after_impostor_tile = save_if_due

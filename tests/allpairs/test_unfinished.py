"""One row's tiles: saved while they are counted, resumed, and shared among workers."""

import numpy as np
import pytest

import earsweep
from earsweep.allpairs import unfinished
from earsweep.pipeline.cluster import Workers
from earsweep.scoring.tiles import BlockTile
from earsweep.store.run import RunFolder


@pytest.fixture
def sweep(tmp_path, tune, monkeypatch):
    """Sweeps 300 templates in small tiles. Their scores are exact in fp32, whatever computes them."""
    tune(TILE=(32, 1), STRIP_HEIGHTS=None, BAND=16, MAX_DIAGONAL=0, CHECKPOINT_SECONDS=0)
    monkeypatch.setattr(unfinished, "SAVING_SHARE", np.inf)
    random = np.random.default_rng(0)
    subjects = random.integers(25, size=300)
    values = np.sign(random.normal(size=(300, 1024)) + 0.2 * random.normal(size=(25, 1024))[subjects])
    np.savez(tmp_path / "t.npz", templates=values, subjects=subjects)

    def run(name, **given):
        folder = RunFolder(earsweep.sweep(tmp_path / "t.npz", out=tmp_path / name, **given).out)
        assert [file.name for file in (folder.path / "rows").iterdir()] == ["00000.npz"]
        ((row, scores),) = folder.all_rows()
        assert 0.1 < row.rank1 < 0.99
        return (
            vars(row) | {"d_prime": round(row.d_prime, 5)} | {k: v.tolist() for k, v in vars(scores).items()}
        )

    return run


@pytest.fixture
def computed(monkeypatch):
    """Lists the tiles that are computed, and stops the job at those whose numbers are in its `stops`."""

    class Computed(list):
        stops = ()

    def compute(tile, *given, add):
        tiles.append(tile.spans)
        if len(tiles) in tiles.stops:
            raise KeyboardInterrupt
        real(tile, *given, add)

    tiles, real = Computed(), BlockTile.compute
    monkeypatch.setattr(BlockTile, "compute", compute)
    return tiles


@pytest.mark.parametrize("memory", ["100MB", "1550kB"])
def test_a_stopped_row_goes_on_with_its_remaining_tiles(sweep, computed, device, memory):
    whole = sweep("whole", device=device, memory=memory)
    total = len(computed)
    computed.clear()
    computed.stops = [total * 3 // 4]
    with pytest.raises(KeyboardInterrupt):
        sweep("stopped", device=device, memory=memory)
    computed.clear()
    computed.stops = ()
    assert sweep("stopped", device=device, memory=memory) == whole and 0 < len(computed) < total / 2


@pytest.mark.parametrize("change", ["tiles", "damage"])
def test_saved_counts_that_do_not_fit_are_not_used(sweep, computed, tune, tmp_path, change):
    whole = sweep("whole")
    computed.stops = [2 * len(computed) - 3]
    with pytest.raises(KeyboardInterrupt):
        sweep("stopped")
    if change == "tiles":
        tune(TILE=(64, 1))
    else:
        file = RunFolder(tmp_path / "stopped").unfinished_file(0)
        file.write_bytes(file.read_bytes()[:5000] + b"damage" + file.read_bytes()[5006:])
    assert sweep("stopped") == whole


def test_two_workers_give_the_counts_of_one_and_resume(sweep, monkeypatch, tune):
    pytest.importorskip("distributed")
    tune(PART_SECONDS=1e-4)
    sent, real = [], Workers.map

    def stopping(self, *given):
        sent.append(sum(map(len, given[-1])))
        for number, result in enumerate(real(self, *given)):
            if len(sent) == 2 and number == 2:
                raise KeyboardInterrupt
            yield result

    monkeypatch.setattr(Workers, "map", stopping)
    with pytest.raises(KeyboardInterrupt):
        sweep("two", workers=2)
    assert sweep("two", workers=2) == sweep("one")
    _, before, after = sent  # the mixed tiles are not scored again
    assert 0 < after < before

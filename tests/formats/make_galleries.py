"""Write an archive of an encoder with a mirror sum, a pooled gallery, a calibration and their decisions.

python -m tests.formats.make_galleries tests/formats/galleries/NAME.tar.xz
"""

import sys

import earsweep
from tests.formats.make import write_archive, write_ears_and_network


def write_galleries():
    write_ears_and_network(12)
    earsweep.train("ears", arch="start.pt", epochs=2, orient="none", fit=True, out="training")
    earsweep.embed("ears", encoder="training/encoder", out="all.npz")
    earsweep.embed("ears", encoder="training/encoder", where=["subject=001", "subject=002"], out="two.npz")
    earsweep.calibrate("all.npz", out="site.json")
    earsweep.enrol("two.npz", gallery="gallery.npz", pool=True)
    earsweep.match("gallery.npz", "all.npz", calibration="site.json", fpir=0.3, out="matches.csv")


if __name__ == "__main__":
    write_archive(sys.argv[1], write_galleries)

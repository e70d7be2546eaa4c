import pytest

import earsweep
from earsweep.data.synthetic import write_ears
from tests.support import SMALL_FIT


@pytest.fixture(scope="package")
def encoder(tmp_path_factory):
    """Fitted on 40 subjects of which `ears` has none."""
    home = tmp_path_factory.mktemp("encoder")
    others = [f"subject={number:03d}" for number in range(13, 53)]
    return earsweep.fit(write_ears(home / "ears", 52, 8), where=others, out=home / "encoder", **SMALL_FIT).out

"""`groups.csv`, which `--by` writes."""

from collections.abc import Sequence

from earsweep.core.errors import EarsweepError
from earsweep.store.folder import OutputFolder
from earsweep.store.rows import Group


def save_groups(folder: OutputFolder, groups: Sequence[Group]) -> None:
    """Write the groups. Raise if the folder holds another file of that name, such as a user's labels."""
    if (file := folder.path / "groups.csv").exists() and not folder.has_own_groups():
        raise EarsweepError(f"{file}: is a file of yours, and --by writes one of that name. Move it.")
    folder.save_lines("groups", Group, groups)

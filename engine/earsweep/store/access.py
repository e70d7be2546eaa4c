"""Who may use a file: what a replaced output passes on to its successor."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

_ACLS = ("system.posix_acl_access", "system.posix_acl_default")


@dataclass(frozen=True)
class Access:
    """The mode, owner, group and access control lists of a file or a folder."""

    mode: int  # with the bits of its type
    owner: int
    group: int
    acls: dict[str, bytes]

    @classmethod
    def of(cls, path: Path) -> "Access | None":
        """Read a path's access, or return None if there is nothing at it."""
        try:
            status = path.stat()
        except OSError:
            return None
        acls = {}
        for name in _ACLS:
            with suppress(OSError, AttributeError):  # most files have none, and only Linux has the call
                acls[name] = os.getxattr(path, name)
        return cls(status.st_mode, status.st_uid, status.st_gid, acls)

    def for_folder(self) -> "Access":
        """Return the access of a folder in this one's place. Whoever could read a file may enter it."""
        if stat.S_ISDIR(self.mode):
            return self
        return replace(self, mode=self.mode | (self.mode & 0o444) >> 2 | stat.S_IRWXU)

    def give(self, path: Path) -> None:
        """Set a path's access, as far as the user's rights and the file system allow."""
        for name, value in self.acls.items():
            with suppress(OSError):
                os.setxattr(path, name, value)
        for ids in ((-1, self.group), (self.owner, -1)):  # apart, since only root may give a file away
            with suppress(OSError, AttributeError):
                os.chown(path, *ids)
        mode = stat.S_IMODE(self.mode)
        if path.stat().st_gid != self.group:  # another group gets no more than everyone has
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        with suppress(OSError):
            path.chmod(mode)


def copy_access(old: Path, new: Path) -> None:
    """Give each part of a folder the access of its counterpart in `old`, or else that of its siblings."""
    if (top := Access.of(old)) is None:
        return
    of_files = next((Access.of(file) for file in old.rglob("*") if file.is_file()), None) or top
    for path in new.rglob("*"):
        usual = top.for_folder() if path.is_dir() else of_files
        (Access.of(old / path.relative_to(new)) or usual).give(path)
    top.for_folder().give(new)

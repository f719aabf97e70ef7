"""Write a file in one step or not at all, and for no more readers than it should have."""

import errno
import os
import shutil
import stat
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

DRAFT_PREFIX = ".torchimpute-"  # of the folders that a process leaves if it is killed outright
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Readers(NamedTuple):
    """Who may read a file, besides its owner."""

    everyone: bool = False
    group: int | None = None

    @classmethod
    def of(cls, paths: Iterable[str | Path | int]) -> "Readers":
        """Those who may read all of these files, folders or open descriptors."""
        groups = set[int | None]()
        for path in paths:
            about = os.stat(path)
            if _has_access_list(path) or not about.st_mode & stat.S_IRGRP:
                groups.add(None)
            elif not about.st_mode & stat.S_IROTH:
                groups.add(about.st_gid)
        return cls(everyone=not groups, group=groups.pop() if len(groups) == 1 else None)

    def restrict(self, path: Path) -> None:
        """Take all access to `path` from everyone else."""
        if self.everyone:
            return
        about = path.stat()
        try:
            path.chmod(about.st_mode & (0o7770 if about.st_gid == self.group else 0o7700))
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP):  # as FAT and some shares answer
                raise
            warnings.warn("This disk does not let the output be made private.", stacklevel=2)


OWNER_ONLY = Readers()
EVERYONE = Readers(everyone=True)


@contextmanager
def replacing(path: str | os.PathLike[str], readers: Readers) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if the block ends without an error."""
    if is_stream(path):
        with naming_failures(path), open(path, "wb") as file:
            yield file
        return
    with drafting(path, readers) as draft, open(draft, "xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def is_stream(path: str | os.PathLike[str] | int) -> bool:
    """A pipe or a device, which is written to and never replaced."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


@contextmanager
def drafting(path: str | os.PathLike[str], readers: Readers) -> Iterator[Path]:
    """A private place to make a file or a folder, which then takes the place of `path`.

    It gets the owner, group and mode of what it replaces, or else the umask's mode, and is then
    closed to all but `readers`.
    """
    target = Path(path).resolve()
    with (
        naming_failures(path),
        tempfile.TemporaryDirectory(".tmp", DRAFT_PREFIX, target.parent) as folder,
    ):
        draft, old = Path(folder, "new"), Path(folder, "old")
        yield draft
        if target.exists():
            _copy_access(target, draft)
        elif readers.group is not None:
            _try_chown(draft, -1, readers.group)
        readers.restrict(draft)
        try:
            if draft.is_dir() and target.is_dir():  # a folder cannot replace one that has files
                target.rename(old)
            draft.replace(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


@contextmanager
def naming_failures(path: str | os.PathLike[str]) -> Iterator[None]:
    """Report a failure to write as an OSError that names `path`, and not its draft."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error  # libraries hide a full disk behind their own errors
        while cause is not None and getattr(cause, "errno", None) not in NO_ROOM:
            cause = cause.__context__
        cause = cause or error
        if not isinstance(cause, OSError) or not cause.errno:
            raise
        elsewhere = cause.filename and DRAFT_PREFIX not in str(cause.filename)
        name = cause.filename if elsewhere else os.fspath(path)
        raise OSError(cause.errno, os.strerror(cause.errno), name) from None


def _copy_access(old: Path, new: Path) -> None:
    """Only root can give a file away, and only a member can give it to a group."""
    about = old.stat()
    _try_chown(new, -1, about.st_gid)
    _try_chown(new, about.st_uid, -1)
    shutil.copystat(old, new)  # the mode, and access lists with it
    os.utime(new)
    if new.stat().st_gid != about.st_gid:
        Readers.of([old]).restrict(new)


def _try_chown(path: Path, owner: int, group: int) -> None:
    with suppress(AttributeError, OSError):  # Windows has no chown
        os.chown(path, owner, group)


def _has_access_list(path: str | Path | int) -> bool:
    """With one, the mode does not tell who may read."""
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except (AttributeError, OSError):  # only Linux lists them
        return False

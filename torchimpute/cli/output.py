"""Output that appears whole or not at all."""

import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

DRAFTS = ".torchimpute-*.tmp"  # hidden, so that readers of a Parquet folder pass over them


@contextmanager
def new_file(name: str | Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `name` if the block ends well. A stream is written as is."""
    if name == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif os.path.exists(name) and not os.path.isfile(name):
        with open(name, "wb") as file:
            yield file
    else:
        target = Path(name).resolve()
        with _draft(target) as draft:
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)


@contextmanager
def new_folder(name: str) -> Iterator[Path]:
    """A folder that takes the place of `name`, and of all it holds, if the block ends well."""
    target = Path(name).resolve()
    with _draft(target) as draft, _draft(target) as old:
        draft.mkdir()
        yield draft
        try:
            if target.exists():
                shutil.copymode(target, draft)
                target.rename(old)
            draft.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


def check_writable(name: str) -> None:
    """Fail now rather than after the work."""
    if name == "-" or (os.path.exists(name) and not os.path.isfile(name)):
        return
    folder = Path(name).resolve().parent
    if not folder.is_dir():
        raise ValueError(f"cannot write {name}: its folder does not exist; create it first")
    if not all(os.access(path, os.W_OK) for path in (folder, name) if os.path.exists(path)):
        raise ValueError(f"cannot write {name}: permission denied")


@contextmanager
def _draft(target: Path) -> Iterator[Path]:
    draft = target.with_name(DRAFTS.replace("*", uuid.uuid4().hex))
    try:
        yield draft
    except OSError as error:
        if error.errno and (error.filename is None or draft.name in str(error.filename)):
            raise OSError(error.errno, os.strerror(error.errno), str(target)) from error
        raise
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)

"""Saving a model: who may read it, and what a full disk leaves."""

import errno
import os

import pytest
from generators import numbers
from shell import full_disk, umask

from torchimpute import Imputer

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and limits")


@pytest.fixture(scope="module")
def imputer():
    return Imputer(method="knn", backend="torch").fit(numbers(600))


def test_a_model_is_its_owner_s_alone(imputer, tmp_path):
    path = tmp_path / "model.pt"
    with umask(0):
        imputer.save(path)
        assert path.stat().st_mode & 0o777 == 0o600
        path.chmod(0o644)
        imputer.save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_full_disk_is_named_wherever_it_stops_the_writer(imputer, tmp_path):
    path = tmp_path / "model.pt"
    imputer.save(path)
    before = path.read_bytes()
    for size in range(0, len(before), len(before) // 12):
        with full_disk(size), pytest.raises(OSError) as caught:
            imputer.save(path)
        assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
        assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_a_disk_without_permissions_takes_the_model_with_a_warning(imputer, tmp_path, monkeypatch):
    def refuse(*arguments, **keywords):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "chmod", refuse)
    with pytest.warns(UserWarning, match="made private"):
        imputer.save(tmp_path / "model.pt")
    assert Imputer.load(tmp_path / "model.pt")(numbers(5)).shape == (5, 4)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        Imputer(method="knn", backend="torch").fit(numbers(20)).save(pipe)
        (tmp_path / "copy").write_bytes(reader.read())
    assert pipe.is_fifo() and Imputer.load(tmp_path / "copy")(numbers(5)).shape == (5, 4)

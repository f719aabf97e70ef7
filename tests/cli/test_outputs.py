"""No output destroys anything, or shows the table to anyone who could not read it before."""

import io
import os
import shutil
import struct
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from generators import numbers
from shell import full_disk, umask

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and links")
as_root = pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="gives files away")

QUICK = "--method=knn", "--backend=torch"


@pytest.fixture
def files(shell):
    """in.csv, and the same table in the folder in/."""
    table = pd.DataFrame(numbers(120), columns=list("abcd"))
    table.to_csv("in.csv", index=False)
    for site in range(2):
        Path(f"in/site={site}").mkdir(parents=True)
        table.to_parquet(f"in/site={site}/0.parquet")
    for path in Path().rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    with umask(0o022):
        yield


def mode(path):
    return os.stat(path).st_mode & 0o777


@contextmanager
def redirected(descriptor, path, how):
    saved = os.dup(descriptor)
    with open(path, how) as file:
        os.dup2(file.fileno(), descriptor)
        try:
            yield file
        finally:
            os.dup2(saved, descriptor)
            os.close(saved)


@pytest.mark.parametrize(
    "suffix", ["csv", "csv.gz", "parquet", "arrow", "npy", "xlsx", "dta", "sav"]
)
def test_draws_never_replace_their_input(shell, files, suffix):
    if suffix in ("xlsx", "dta", "sav"):
        pytest.importorskip("openpyxl" if suffix == "xlsx" else "pyreadstat")
    name = f"table.{suffix}"
    shell("fill", "in.csv", "-o", name, "--only=a", *QUICK)
    assert "would destroy the input" in shell.refuses("fill", name, "-o", name, "--draws=2")


@pytest.mark.parametrize(
    "command",
    [
        "fit in.csv -o in.csv",
        "fit in.csv -o other.csv",
        "fit in.csv -o link.csv",
        "fit in.csv -o network.pt",
        "fit in -o in/model",
        "fill in.csv -o link.csv --draws 2",
        "fill link.csv -o ./in.csv --draws 2",
        "fill in.csv -o hard.csv --draws 2",
        "fill in.csv -o link.parquet",
        "fill in.csv -o link.csv.gz",
        "fill in.csv -o model --model model",
        "fill in.csv -o model",
        "fill other.csv -o link.csv --reference in.csv",
        "fill other.csv -o in/site=0/0.parquet --reference in",
        "fill in -o in/site=0/0.parquet --draws 2",
        "fill in -o in/all.csv",
        "fill in -o in",
        "fill in -o .",
        "fill in -o filled --reference filled",
        "fill in.csv -o filled",
        "evaluate in.csv --plot link.png",
        "evaluate other.csv --gaps in.csv --plot link.png",
    ],
)
def test_an_output_that_would_destroy_something_is_refused(shell, files, command):
    shutil.copy("in.csv", "other.csv")
    os.link("in.csv", "hard.csv")
    torch.save({"weight": torch.ones(2)}, "network.pt")
    for suffix in ("csv", "csv.gz", "parquet", "png"):
        Path(f"link.{suffix}").symlink_to("in.csv")
    if "-o model" in command:
        shell("fit", "in.csv", "-o", "model", *QUICK)
    if "filled" in command:
        shell("fill", "in", "-o", "filled", *QUICK)
    error = shell.refuses(*command.split())
    assert any(words in error for words in ("would destroy", "overlaps", "is a folder"))


def test_a_redirection_does_not_hide_the_input(shell, files, monkeypatch):
    Path("in.csv").chmod(0o600)
    with redirected(0, "in.csv", "r") as file:
        monkeypatch.setattr("sys.stdin", file)
        assert "would destroy" in shell.refuses("fill", "-", "-o", "in.csv", "--draws=2")
        file.seek(0)
        shell("fill", "-", "-o", "out.csv", *QUICK)
    assert mode("out.csv") == 0o600
    with redirected(1, "in.csv", "a"):
        assert "would destroy" in shell.refuses("fill", "in.csv", "-o", "-")


def test_earlier_outputs_are_replaced(shell, files):
    Path("model").touch()  # as mktemp leaves it
    for _ in range(2):
        shell("fit", "in.csv", "-o", "model", *QUICK)
        shell("fill", "in.csv", "-o", "out.csv", "--model=model")
    Path("model").write_bytes(Path("model").read_bytes()[:1000])
    assert "damaged" in shell.refuses("fill", "in.csv", "-o", "out.csv", "--model=model")
    shell("fit", "in.csv", "-o", "model", *QUICK)
    shell("fill", "in.csv", "-o", "in.csv", "--reference=./in.csv", *QUICK)
    assert Path("in.csv").read_text() == Path("out.csv").read_text()


@pytest.mark.parametrize(
    ("given", "wanted"), [(0o600, 0o600), (0o400, 0o600), (0o660, 0o640), (0o666, 0o644)]
)
def test_an_output_is_no_more_readable_than_its_input(shell, files, given, wanted):
    Path("earlier.csv").write_text("a\n")
    shutil.copy("in.csv", "public.csv")
    Path("in.csv").chmod(given)
    for name in ("out.csv", "earlier.csv", "out.parquet.gz"):
        shell("fill", "in.csv", "-o", name, *QUICK)
        assert mode(name) == wanted
    shell("fill", "public.csv", "-o", "taught.csv", "--reference=in.csv", *QUICK)
    shell("fit", "in.csv", "-o", "model", *QUICK)
    assert (mode("taught.csv"), mode("model")) == (wanted, 0o600)


def test_a_picture_is_no_more_readable_than_its_table(shell, files):
    pytest.importorskip("matplotlib")
    Path("in.csv").chmod(0o600)
    shell("evaluate", "in.csv", "--plot=out.svg", "--columns=a,b", "--gaps=random", *QUICK)
    assert mode("out.svg") == 0o600


@pytest.mark.parametrize("private", ["in", "in/site=1", "in/site=1/0.parquet"])
def test_a_folder_is_no_more_readable_than_any_of_its_parts(shell, files, private):
    shell("fill", "in", "-o", "out", *QUICK)
    assert (mode("out"), mode("out/site=1/0.parquet")) == (0o755, 0o644)
    Path(private).chmod(0o700)
    shell("fill", "in", "-o", "out", *QUICK)
    assert (mode("out"), mode("out/site=1/0.parquet")) == (0o700, 0o600)


@as_root
def test_a_group_s_right_to_read_passes_to_no_other_group(shell, files):
    Path("earlier.csv").write_text("a\n")
    os.chown("in.csv", 1234, 5678)
    Path("in.csv").chmod(0o640)
    shell("fill", "in.csv", "-o", "out.csv", *QUICK)
    shell("fill", "in.csv", "-o", "earlier.csv", *QUICK)
    assert (Path("out.csv").stat().st_gid, mode("out.csv")) == (5678, 0o640)
    assert mode("earlier.csv") == 0o600


@pytest.mark.parametrize("given", [0o600, 0o604, 0o666])
def test_a_file_filled_in_place_keeps_its_links_owner_group_and_mode(shell, files, given):
    owners = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown("in.csv", *owners)
    Path("in.csv").chmod(given)
    Path("link.csv").symlink_to("in.csv")
    shell("fill", "link.csv", "-o", "link.csv", *QUICK)
    about = os.stat("in.csv")
    assert (about.st_uid, about.st_gid, mode("in.csv")) == (*owners, given)
    assert Path("link.csv").is_symlink() and np.isfinite(pd.read_csv("in.csv")).all().all()


def test_another_user_s_file_is_not_taken_over(shell, files, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.stat("in.csv").st_uid + 1)
    assert "yours; name another output" in shell.refuses("fill", "in.csv", "-o", "in.csv")
    shell("fill", "in.csv", "-o", "out.csv", *QUICK)


def test_an_access_list_stays_in_place_and_opens_no_output_to_the_group(shell, files):
    # Linux's form of: owner rw, user 1234 r, group none, mask r, others none. It shows as 0640.
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr("in.csv", "system.posix_acl_access", listed)
    except (AttributeError, OSError):
        pytest.skip("no access lists here")
    for name in ("out.csv", "in.csv"):
        shell("fill", "in.csv", "-o", name, *QUICK)
    assert (mode("in.csv"), mode("out.csv")) == (0o640, 0o600)
    assert os.getxattr("in.csv", "system.posix_acl_access") == listed


@as_root
def test_a_group_that_cannot_be_kept_does_not_hand_its_rights_on(shell, files, monkeypatch):
    def refuse(*arguments):
        raise PermissionError("not a member of the group")

    os.chown("in.csv", -1, 5678)
    Path("in.csv").chmod(0o640)
    monkeypatch.setattr(os, "chown", refuse)
    for name in ("out.csv", "in.csv"):
        shell("fill", "in.csv", "-o", name, *QUICK)
        assert mode(name) == 0o600


@pytest.mark.parametrize(
    "command",
    [
        "fill in.csv -o in.csv",
        "fill in.csv -o out.csv.gz",
        "fill in/site=0/0.parquet -o in/site=0/0.parquet",
        "fill in -o out",
        "fit in.csv -o model",
    ],
)
def test_a_full_disk_is_named_and_loses_nothing(shell, files, command):
    with full_disk(2000):
        error = shell.refuses(*command.split(), *QUICK)
    assert error == f"torchimpute: error: {command.split()[-1]}: File too large\n"


@pytest.mark.parametrize("command", ["fill in.csv -o -", "evaluate in.csv --gaps=random"])
def test_a_full_disk_behind_standard_output_is_named(shell, files, monkeypatch, command):
    with open("log", "wb", buffering=0) as raw, monkeypatch.context() as patch, full_disk(0):
        patch.setattr("sys.stdout", io.TextIOWrapper(raw, write_through=True))
        status, _, error = shell.run(*command.split(), *QUICK)
    assert (status, error) == (1, "torchimpute: error: standard output: File too large\n")

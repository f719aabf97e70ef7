"""Long work shows how far it has come, where someone watches."""

import io
import re
import sys
import threading
import time

import pytest
from generators import gappy

from torchimpute import Imputer
from torchimpute._model import fitted
from torchimpute._runtime import progress

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def slow(monkeypatch):
    """Any work counts as long, and each chunk of it lasts for a few updates."""
    monkeypatch.setattr(progress, "DELAY", 0.001)
    monkeypatch.setattr(progress, "PERIOD", 0.001)
    monkeypatch.setattr(fitted, "LONG_CELLS", 1)
    advance = progress.advance
    monkeypatch.setattr(progress, "advance", lambda rows: (advance(rows), time.sleep(0.02)))


@pytest.mark.parametrize(
    ("screen", "options", "shown"),
    [
        (Terminal, {}, True),
        (Terminal, {"time": True}, True),
        (Notebook, {}, True),
        (io.StringIO, {"progress": True}, True),
        (io.StringIO, {}, False),
        (Terminal, {"progress": False}, False),
    ],
)
def test_a_fit_and_a_fill_show_their_progress(slow, monkeypatch, screen, options, shown):
    monkeypatch.setattr(sys, "stderr", screen())
    x, threads = gappy(200), threading.active_count()
    Imputer(keep_rows=True, backend="torch", **options).fit(x)(x)
    text = sys.stderr.getvalue()
    assert bool(text) == shown and threading.active_count() == threads
    if shown:
        assert "fitting, 0:0" in text and text.endswith(" \r")
        assert re.search(rf"filling, 0:0\d, \d+% of {x.isnan().any(1).sum()} rows", text)


def test_short_work_shows_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    with progress.shown("fitting"):
        progress.advance(5)
    assert not sys.stderr.getvalue()

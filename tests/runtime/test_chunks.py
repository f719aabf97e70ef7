"""The chunk loop: its sizes, its retries, and the order of its copies, on a mock of CUDA."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from torchimpute import impute
from torchimpute._core.stage import Stage
from torchimpute._options import Options
from torchimpute._runtime import chunks, transfer

CPU, CUDA, MIB, GIB = torch.device("cpu"), torch.device("cuda"), 2**20, 2**30


def doubled(work, count=100):
    """Run `work`, which doubles, in chunks of at most 32 rows; every third row is complete."""
    x, gaps, options = torch.arange(count), torch.arange(count) % 3, Options(memory_limit=64 * MIB)
    out = torch.zeros_like(x)
    for rows, (part,) in chunks.run_chunks(
        work, [x], chunks.Plan.of(gaps), lambda _: MIB, options, CPU
    ):
        out[rows] += part
    assert torch.equal(out, 2 * x * (gaps > 0))


@pytest.mark.parametrize(
    ("free", "cached", "limit"),
    [(70 * GIB, 0, 8 * GIB), (6 * GIB, 0, 3 * GIB), (GIB, 3 * GIB, 2 * GIB), (0, 0, MIB)],
)
def test_the_limit_on_a_card_follows_its_free_memory(monkeypatch, free, cached, limit):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: cached + GIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: GIB)
    assert chunks.memory_limit(Options(), CUDA) == limit
    assert chunks.memory_limit(Options(memory_limit=5 * MIB), CUDA) == 5 * MIB


def test_running_out_of_memory_halves_the_chunk_for_good():
    tried = []

    def work(x, n_gaps, memory):
        tried.append((len(x), memory // MIB))
        if len(x) > 10 and len(tried) > 1:
            raise torch.OutOfMemoryError
        return [2 * x]

    doubled(work)
    assert tried == [(32, 32), (32, 32), (16, 16), *[(8, 8)] * 4, (2, 8)]


def test_a_row_that_never_fits_raises():
    tried = []

    def work(x, n_gaps, memory):
        tried.append((len(x), memory))
        raise torch.OutOfMemoryError("the card is full")

    with pytest.raises(torch.OutOfMemoryError, match="the card is full"):
        doubled(work)
    assert tried[-1] == (1, MIB // 2) and len(tried) < 10


@pytest.fixture
def card(monkeypatch):
    """Streams that only keep a log, with the CPU as their device."""
    log, current = [], ["compute"]

    def stream(name):
        event = SimpleNamespace(synchronize=lambda: log.append(f"host waits for {name}"))
        return SimpleNamespace(
            name=name,
            wait_stream=lambda other: log.append(f"{name} waits for {other.name}"),
            record_event=lambda: event,
        )

    @contextmanager
    def inside(stream):
        current.append(stream.name)
        yield
        current.pop()

    def to(tensor, *arguments, non_blocking=False, original=torch.Tensor.to, **keywords):
        if non_blocking:
            log.append(f"copy on {current[-1]}")
        return original(tensor, *arguments, **keywords)

    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream("compute"))
    monkeypatch.setattr(torch.cuda, "stream", inside)
    monkeypatch.setattr(transfer, "_side_streams", lambda device: (stream("up"), stream("down")))
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: log.append("pin") or x)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda _, s: log.append(f"keep for {s.name}")
    )
    return SimpleNamespace(log=log, current=current)


def test_the_next_chunk_starts_before_the_host_waits(card, monkeypatch):
    monkeypatch.setattr(transfer, "between", lambda tables, device: transfer.Overlapped(device))
    doubled(lambda x, *_: card.log.append(f"work on {card.current[-1]}") or [2 * x])
    chunk = [
        *("pin", "copy on up", "compute waits for up", "keep for compute"),
        "work on compute",
        *("down waits for compute", "copy on down", "keep for down"),
    ]
    wait = "host waits for down"
    assert card.log == [*chunk, *chunk, wait, *chunk, wait, wait]


def test_only_host_rows_without_a_graph_are_streamed(card):
    x = torch.ones(3, requires_grad=True)
    assert isinstance(transfer.between([x.detach()], CUDA), transfer.Overlapped)
    assert isinstance(transfer.between([x.detach(), x], CUDA), transfer.Direct)
    assert isinstance(transfer.between([x.detach()], CPU), transfer.Direct)
    assert isinstance(transfer.between([x.detach().to("meta")], CUDA), transfer.Direct)
    with torch.no_grad():
        assert isinstance(transfer.between([x], CUDA), transfer.Overlapped)


def test_streaming_and_retries_change_no_result(card, monkeypatch):
    """Fitting sums over its chunks, so a chunk that was lost or repeated would show."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(150, 5, generator=generator, dtype=torch.float64).cumsum(1)
    x[torch.rand(x.shape, generator=generator) < 0.2] = torch.nan
    expected, estimate = impute(x, backend="torch"), Stage.estimate

    def cramped(stage, chunk):
        if len(chunk.z) > 40:
            raise torch.OutOfMemoryError
        return estimate(stage, chunk)

    monkeypatch.setattr(Stage, "estimate", cramped)
    monkeypatch.setattr(transfer, "between", lambda tables, device: transfer.Overlapped(device))
    torch.testing.assert_close(impute(x, backend="torch"), expected)
    assert "host waits for down" in card.log

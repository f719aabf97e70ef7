"""Fit once on a stream, save, and fill batch by batch, on CUDA if there is one."""

import tempfile
from pathlib import Path

import torch

from torchimpute import Imputer

device = "cuda" if torch.cuda.is_available() else "cpu"
BATCHES, ROWS = (100, 10_000) if device == "cuda" else (10, 2000)


def batches():
    """Pairs of (rows with gaps, the truth): 16 noisy readings of 3 hidden causes."""
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(3, 16, generator=generator)
    for _ in range(BATCHES):
        truth = torch.tanh(torch.randn(ROWS, 3, generator=generator) @ mixing)
        truth += 0.05 * torch.randn(ROWS, 16, generator=generator)
        yield truth.where(torch.rand(ROWS, 16, generator=generator) > 0.1, torch.nan), truth


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "imputer.pt"
    Imputer(device=device, max_reference=5000).fit(batches()).save(path)
    imputer = Imputer.load(path, device=device)

errors = torch.cat([(imputer(x) - truth)[x.isnan()] for x, truth in batches()])
print(f"Filled {len(errors):,} cells in {BATCHES * ROWS:,} rows on {device}")
print(f"RMSE {errors.square().mean().sqrt():.3f}, where the noise alone gives 0.050")

"""A small table with related columns and gaps, for the tests of the fronts."""

import torch


def gappy(rows=80, columns=4, missing=0.2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    mixing = torch.randn(2, columns, generator=torch.Generator().manual_seed(columns))
    x = torch.randn(rows, 2, generator=generator) @ mixing
    x = (x + 0.2 * torch.randn(rows, columns, generator=generator)).double()
    return x.masked_fill(torch.rand(rows, columns, generator=generator) < missing, torch.nan)

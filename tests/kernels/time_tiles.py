"""Time the Triton search under other tiles, to choose `scan.TILES`. It needs a card.

Usage: PYTHONPATH=.:benchmarks python tests/kernels/time_tiles.py
"""

from functools import partial

import torch
from generators import surface
from triton.testing import do_bench

from torchimpute._kernels.triton import scan
from torchimpute._kernels.triton.search import Search

ROWS, DONORS = 20_000, 1_000_000
TILES = [
    *((128, 64, 8, stages, registers) for stages in (2, 3, 4) for registers in (128, 255)),
    *((64, 64, 4, 2, 128), (64, 64, 4, 3, 168), (128, 32, 4, 3, 168), (128, 64, 4, 3, 255)),
    *((128, 128, 8, 2, 255), (256, 64, 8, 3, 255), (256, 64, 16, 3, 128)),
]

if __name__ == "__main__":
    table = torch.from_numpy(surface(ROWS + DONORS, 32, 12)).double().cuda()
    known = torch.rand_like(table) < 0.8
    rows = table[:ROWS] * known[:ROWS], known[:ROWS].double(), ~known[:ROWS]
    search = partial(Search(table[ROWS:], known[ROWS:], 65), *rows, 2**32)
    for tile in TILES:
        scan.TILES[32] = scan.Tile(*tile)
        try:
            outcome = f"{ROWS * DONORS / do_bench(search) / 1e6:.0f} G pairs/s"
        except Exception as error:  # such as a tile that needs too much shared memory
            outcome = f"FAILED: {error}"
        print(f"{scan.TILES[32]}: {outcome}", flush=True)

"""Ways to estimate a gap. `contract.py` says what each of them provides."""

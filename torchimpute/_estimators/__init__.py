"""Ways to estimate a gap. `_core/estimator.py` says what each of them provides."""

"""Estimators that use a row's time and unit, and the trial and blend that go with them."""

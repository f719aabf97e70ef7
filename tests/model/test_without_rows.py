"""`keep_rows=False`: a model that holds no row of its table."""

import numpy as np
import pytest
import torch

import torchimpute
from torchimpute import cli
from torchimpute.module import fitted_of
from torchimpute.sklearn import LLSImputer


def table(rows=300, columns=5, seed=0):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(rows, 2)) @ rng.normal(size=(2, columns))
    truth += 0.1 * rng.normal(size=truth.shape)
    return truth, np.where(rng.random(truth.shape) < 0.15, np.nan, truth)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keep_rows": 0}, 'use True, False or "auto"'),
        ({"keep_rows": False, "method": "rlls"}, "method='rlls' .* leave one of them out"),
        ({"keep_rows": False, "n_neighbors": 5}, "n_neighbors=5 .* leave one of them out"),
    ],
)
def test_options_that_need_rows_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        torchimpute.Imputer(**options)


def test_every_front_takes_the_option(tmp_path):
    truth, x = table()
    np.save(tmp_path / "x.npy", x)
    cli.main(["fit", str(tmp_path / "x.npy"), "-o", str(tmp_path / "x.pt"), "--no-keep-rows"])
    filled = torchimpute.impute(x, keep_rows=False)
    assert np.sqrt(np.mean((filled - truth)[np.isnan(x)] ** 2)) < 0.4 * truth.std()
    for imputer in (
        torchimpute.Imputer(keep_rows=False).fit(x),
        torchimpute.Imputer.load(tmp_path / "x.pt"),
        LLSImputer(keep_rows=False).fit(x).imputer_,
    ):
        assert fitted_of(imputer).model.reference is None
        np.testing.assert_allclose(imputer(x), filled)
        assert (imputer.explain(x).neighbors == -1).all()
    assert fitted_of(torchimpute.Imputer(keep_rows=True).fit(x)).model.reference is not None


def test_what_asks_about_rows_has_nothing_to_do():
    _, x = table()
    imputer = torchimpute.Imputer(keep_rows=False).fit(x)
    found = imputer.explain(x, rows=np.arange(len(x)))
    assert np.isnan(found.alpha).all() and (found.std[np.isnan(x)] > 0).all()
    np.testing.assert_array_equal(found.values, imputer.explain(x).values)
    report = torchimpute.evaluate(x, keep_rows=False)
    assert str(report) != str(torchimpute.evaluate(x, keep_rows=True))


def test_portable_carries_rows_only_when_told_to():
    x = torch.from_numpy(table()[1])
    with pytest.raises(ValueError, match=r"300 rows.*keep_rows=False.*portable\(keep_rows=True\)"):
        torchimpute.Imputer(keep_rows=True).fit(x).portable()
    imputer = torchimpute.Imputer(keep_rows=False).fit(x)
    torch.testing.assert_close(imputer.portable()(x), imputer(x))

"""A mixture of Student distributions, and what it says of a row's gaps.

Each component is a ridge regression of every feature on every other. With its precision P, and r
the row less its mean, with 0 at the row's gaps g,

    b = (P r)_g     fill = -P_gg⁻¹ b     covariance = P_gg⁻¹     distance = rᵀP r - bᵀP_gg⁻¹ b

where the distance is Mahalanobis's over the observed features. Only a few candidates are worked
out for a row: the first component, which is the whole table's, and those nearest by their
diagonals. Every step is continuous in the row, has a fixed shape, and never waits for the host.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import torch
from torch import Tensor

from ..._core.columnwise import totals_by
from ..._core.gaps import Gaps
from ..._core.linalg import stacked
from ..._core.linalg.cholesky import factor
from ..._core.parts import Form, Part


class Posterior(NamedTuple):
    """Each candidate's view of each row. The small matrices come first, for the sake of speed."""

    chosen: Tensor  # (rows, candidates) among the components
    gaps: Gaps
    fills: Tensor  # (n_gaps, rows, candidates) less the centre
    factor: Tensor | None  # see `root`; only if it was asked for
    spread: Tensor  # (rows, candidates) the factor on that covariance: above 1 for a far row
    log_odds: Tensor  # (rows, candidates) of the row under each, over those under the likeliest
    priors: Tensor  # (rows, candidates) sizes, which fade where a component stops being a candidate

    @property
    def root(self) -> Tensor:
        """R, where RᵀR is the gaps' covariance; (n_gaps, n_gaps, rows, candidates)."""
        assert self.factor is not None
        return self.factor

    def shares(self, temperature: float) -> Tensor:
        odds = self.priors * (self.log_odds / temperature).exp()
        return odds / odds.sum(1, keepdim=True)


@dataclass(frozen=True, eq=False)
class Components(Part):
    name = "components"

    centre: Annotated[Tensor, Form("features")]  # taken from z first, so that nothing cancels
    means: Annotated[Tensor, Form("components", "features")]
    precisions: Annotated[Tensor, Form("components", "features", "features")]
    counts: Annotated[Tensor, Form("components")]  # the rows that each was learnt from
    # These follow from the fit, and spare every call the work.
    pulls: Annotated[Tensor, Form("components", "features")]  # precision · mean
    log_heights: Annotated[Tensor, Form("components")]  # log |P| / 2
    sizes: Annotated[Tensor, Form("components")]  # each one's prior odds
    # An observed z adds a z² + b z + c to a component's diagonal distance.
    diagonals: Annotated[Tensor, Form(3, "features", "components")]
    candidates: int = 8  # the CPU kernel has a lane for each, and takes no other number
    freedom: float = 10.0  # Student's degrees; heavy tails keep a far row from owning a component
    # Likelihoods learnt from few rows are too sure, so they are flattened by a root. The blend
    # chooses between the two for each column.
    temperature: float = 1.5
    soft_temperature: float = 3.5
    least_share: float = 0.02  # of a row: a component learns from what it has of it beyond this
    reach: float = 16.0  # the spread past which a local model is no longer trusted
    # Such a row may be extreme throughout, and follow the first component, or have one wild cell.
    far_share: float = 0.3125  # of that component's step from the centre

    def is_consistent(self) -> bool:
        positive = (self.freedom, self.temperature, self.soft_temperature, self.reach)
        sizes = len(self.means) > 0 and self.candidates == 8
        return sizes and min(positive) > 0 and bool(((self.counts > 0) & (self.sizes > 0)).all())

    @classmethod
    def of(
        cls, centre: Tensor, means: Tensor, precisions: Tensor, variances: Tensor, counts: Tensor
    ) -> Self:
        """The first component is the whole table's. It is as likely as the mean of the others."""
        sizes = torch.cat([counts[1:].mean(0, keepdim=True).nan_to_num(1.0), counts[1:]])
        log_heights = factor(precisions).diagonal(0, 1, 2).log().sum(1)
        terms = 1 / variances, -2 * means / variances, means.square() / variances + variances.log()
        pulls, diagonals = (precisions @ means[..., None])[..., 0], torch.stack(terms).mT
        return cls(
            centre, means, precisions, counts, pulls, log_heights, sizes, diagonals.contiguous()
        )

    def __len__(self) -> int:
        return len(self.means)

    def estimate(
        self, z: Tensor, observed: Tensor, n_gaps: int, detailed: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The estimates, (rows, 1 or 3, features), and if `detailed` their variance.

        They are the first component's and, if it has others, the mixture's at each temperature.
        """
        found = self.given(z, observed, n_gaps, detailed)
        shares, fills = found.shares(self.temperature), self.within_reach(found)
        estimates, mean = [found.fills[..., 0]], (fills * shares).sum(2)
        if len(self) > 1:
            soft = found.shares(self.soft_temperature)
            estimates += [(fills * soft).sum(2), mean]
        table = found.gaps.put(torch.stack(estimates).permute(2, 0, 1)) + self.centre
        if not detailed:
            return table, None
        variances = found.root.square().sum(0) * found.spread
        variance = ((variances + (fills - mean[..., None]).square()) * shares).sum(2)
        return table, found.gaps.put(variance.T[:, None])[:, 0]

    def within_reach(self, found: Posterior) -> Tensor:
        """The fills, which give way to a cautious one for a row far outside a component."""
        kept = (self.reach / found.spread.clamp_min(self.reach)).sqrt()
        cautious = self.far_share * found.fills[..., :1]
        return cautious + kept * (found.fills - cautious)

    def given(self, z: Tensor, observed: Tensor, n_gaps: int, with_root: bool = True) -> Posterior:
        seen = observed.to(z.dtype)
        z = (z - self.centre) * seen
        chosen, taper = self._candidates(z, seen)
        means, pulls = (_rows(table, chosen) for table in (self.means, self.pulls))
        pulls = self._times_precisions(z, chosen, gather=n_gaps >= z.shape[1]) - pulls
        distances = ((z[:, None] - means) * pulls).sum(2)

        gaps, blocks = self._blocks(chosen, observed, n_gaps)
        pulls = gaps.take(pulls).permute(2, 0, 1).contiguous()
        solved = stacked.solve(blocks, pulls, gaps.real.T.contiguous()[..., None], with_root)
        distances = (distances - solved.quadratic).clamp_min(0) + self.freedom
        freedom = seen.sum(1, keepdim=True) + self.freedom
        log_odds = solved.log_determinant + freedom * distances.log()
        log_odds = _rows(self.log_heights, chosen) - log_odds / 2
        return Posterior(
            chosen, gaps, -solved.solution, solved.root, distances / freedom,
            log_odds - log_odds.amax(1, keepdim=True), taper * _rows(self.sizes, chosen),
        )  # fmt: skip

    def expect(self, z: Tensor, observed: Tensor, n_gaps: int) -> tuple[Tensor, Tensor]:
        """The E step: each component's count of rows, and its sum of weight · [z, 1] [z, 1]ᵀ.

        A far row has less weight. The sum includes the covariance of the row's gaps.
        """
        (count, width), found = self.means.shape, self.given(z, observed, n_gaps)
        shares = found.shares(self.temperature) - self.least_share
        row, place = (shares > 0).nonzero().unbind(1)
        shares, chosen = shares[row, place], found.chosen[row, place]
        gaps = Gaps(found.gaps.index[row], found.gaps.real[row], width)
        filled = gaps.put(found.fills[:, row, place].T[:, None])[:, 0]
        filled = torch.nn.functional.pad(
            filled + ((z - self.centre) * observed)[row], (0, 1), value=1.0
        )
        weighted = filled * (shares / found.spread[row, place])[:, None]
        products = weighted[:, :, None] * filled[:, None]
        root = found.root[:, :, row, place].permute(2, 0, 1)
        pairs = (gaps.index[:, :, None] * (width + 1) + gaps.index[:, None]).flatten(1)
        # A row's gaps are distinct, so no two of these land on one cell.
        products.flatten(1).scatter_add_(1, pairs, (root.mT @ root).flatten(1) * shares[:, None])
        return totals_by(chosen, shares, count), totals_by(chosen, products, count)

    def _candidates(self, z: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
        if len(self) <= self.candidates:
            chosen = torch.arange(len(self), device=z.device).expand(len(z), -1)
            return chosen, torch.ones_like(chosen, dtype=z.dtype)
        distances = torch.cat([z.square(), z, seen], 1) @ self.diagonals.flatten(0, 1)[:, 1:]
        least, places = distances.topk(self.candidates, largest=False)  # the last marks the edge
        taper = (least[:, -1:] - least[:, :-1]).clamp_max(1) + 1e-12
        pad = torch.nn.functional.pad
        return pad(places[:, :-1] + 1, (1, 0)), pad(taper, (1, 0), value=1.0)

    def _times_precisions(self, z: Tensor, chosen: Tensor, gather: bool) -> Tensor:
        """P z for each candidate; (rows, candidates, features)."""
        width = z.shape[1]
        if len(self) <= self.candidates:
            return (z @ self.precisions.flatten(0, 1).T).view(*chosen.shape, width)
        if gather or z.requires_grad:
            matrices = _rows(self.precisions, chosen).flatten(1, 2)
            return (z[:, None] @ matrices.mT).view(*chosen.shape, width)
        # It copies no matrix, but has no second derivative and no operator in ONNX.
        lines = (chosen[..., None] * width + torch.arange(width, device=z.device)).flatten(0, 1)
        weights = z[:, None].expand(*chosen.shape, width).flatten(0, 1)
        return torch.nn.functional.embedding_bag(
            lines, self.precisions.flatten(0, 1), mode="sum", per_sample_weights=weights
        ).view(*chosen.shape, width)

    def _blocks(
        self, chosen: Tensor, observed: Tensor, n_gaps: int
    ) -> tuple[Gaps, stacked.Matrices]:
        """The gaps, and each candidate's P_gg."""
        width = observed.shape[1]
        if n_gaps >= width:  # then the features can stay in their order
            return Gaps.everywhere(observed), lambda rows, columns: _rows(
                self.precisions[:, rows, columns], chosen
            ).permute(2, 3, 0, 1)
        gaps, starts = Gaps.of(observed, n_gaps), chosen * width**2
        index = gaps.index.T.contiguous()
        return gaps, lambda rows, columns: self.precisions.take(
            (index[rows, None] * width + index[columns])[..., None] + starts
        )


def _rows(table: Tensor, index: Tensor) -> Tensor:
    """table[index], by an operator that is faster."""
    return table.index_select(0, index.flatten()).view(*index.shape, *table.shape[1:])

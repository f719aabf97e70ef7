"""Sums, products and ratios: Σ w·x = c, or the same on logs, to within the columns' rounding.

A row is brought to them by Newton's method. With each identity's residual r and gradient J, and
how readily each gap gives way, G, which is 0 at an observed cell,

    step = -G Jᵀ (J G Jᵀ + rounding²)⁻¹ r

In deviations, that is the shortest move after which they hold. Every shape is fixed.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..constants import TINY
from ..linalg import stacked
from ..parts import Form, Part

SLACK = 3.5  # deviations of the rounding, past which a row breaks an identity


@dataclass(frozen=True, eq=False)
class Identities(Part):
    """Its methods take the `terms` of some rows, with a positive value wherever one is unknown."""

    name = "identities"

    weights: Annotated[Tensor, Form("identities", "terms")]
    constants: Annotated[Tensor, Form("identities")]
    # What each term adds to the residual's deviation; on logs, times the term.
    rounding: Annotated[Tensor, Form("identities", "terms")]
    exact: Annotated[Tensor, Form("identities", dtype=torch.bool)]  # but for binary arithmetic
    # For a product: whether it is 0 on one side only if it is on the other.
    vanishes: Annotated[Tensor, Form("identities", dtype=torch.bool)]
    deviations: Annotated[Tensor, Form("terms")]
    n_sums: int  # they come first, and the others are on logs
    steps: int  # of Newton's method. Each but the first also holds the cells that reached a bound

    def is_consistent(self) -> bool:
        return 0 <= self.n_sums <= len(self.weights) > 0 and bool((self.deviations > 0).all())

    @property
    def has_logs(self) -> bool:
        return self.n_sums < len(self.weights)

    def binding(self, x: Tensor, free: Tensor, usable: Tensor) -> Tensor:
        """For each row and identity: whether each term is `free`, or a `usable` reading."""
        unusable, n = ~(free | usable), self.n_sums
        barred = self._any(unusable)
        if self.has_logs:
            barred = torch.cat([barred[:, :n], self._any(unusable | (~free & (x <= 0)))[:, n:]], 1)
        return ~barred

    def zeros(self, x: Tensor, free: Tensor, usable: Tensor) -> Tensor:
        """True at a product's only gap on one side, where nothing but the other side has a 0."""
        sides = torch.stack([self.weights > 0, self.weights < 0]).double() * self.vanishes[:, None]
        gaps, zeros = (
            [cells.double() @ own.T for own in sides] for cells in (free, usable & (x == 0))
        )
        found = [((gaps[i] == 1) & (zeros[i] == 0) & (zeros[1 - i] > 0)).double() for i in (0, 1)]
        return free & (found[0] @ sides[0] + found[1] @ sides[1] > 0)

    def residuals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """What each identity is off by, and the deviation that rounding explains."""
        n, noise = self.n_sums, self.rounding.sum(1).expand(len(x), -1)
        sums = _weighed(x, self.weights[:n])
        if self.has_logs:
            x = self._positive(x)
            sums = torch.cat([sums, _weighed(x.log(), self.weights[n:])], 1)
            noise = torch.cat([noise[:, :n], _weighed(x.reciprocal(), self.rounding[n:])], 1)
        return sums - self.constants, noise

    def aims(self, x: Tensor) -> Tensor:
        """The residuals to end with. One that rounding explains is no reason to move a fill."""
        residuals, noise = self.residuals(x)
        return residuals / (1 + (residuals / (2 * noise + 1e-12)).square().square())

    def step(self, x: Tensor, give: Tensor, binding: Tensor, aims: Tensor) -> tuple[Tensor, Tensor]:
        """x nearer to the `aims`. Only the ratios within a row's `give` matter.

        It also gives the aims for a next step, which allow for what it has put down to rounding.
        """
        (residuals, noise), slopes = self.residuals(x), self._slopes(x)
        squares = slopes.square()
        share = (squares * give[:, None]).sum(2) / ((squares * (give > 0)[:, None]).sum(2) + TINY)
        noise = noise.square() * share
        pulls = self._solve(slopes, give, noise, aims - residuals, binding).solution.T
        move, aims = (
            (slopes * pulls[..., None]).sum(1) * give * self.deviations,
            aims - noise * pulls,
        )
        if not self.has_logs:
            return x + move, aims
        # A term of products alone moves by a factor, which is exact and keeps it positive.
        in_sums, in_logs = (own.any(0) for own in (self.weights != 0).tensor_split([self.n_sums]))
        base = self._positive(x)
        scaled = base * (move / base).clamp(-50, 50).exp()
        moved = scaled.where(~in_sums, (x + move).maximum(x / 16)).where(in_logs, x + move)
        return moved.where(move != 0, x), aims

    def settled(self, x: Tensor, free: Tensor, binding: Tensor) -> tuple[Tensor, Tensor]:
        """True at the gaps that the readings determine, and the deviation that rounding leaves."""
        slopes, noise = self._slopes(x), self.residuals(x)[1]
        give = free / ((slopes.square() * binding[..., None]).sum(1) + TINY)
        root = self._solve(slopes, give, 0 * noise, noise, binding, with_root=True).root
        assert root is not None
        half = root.permute(2, 0, 1) @ slopes
        gains = (root.permute(2, 1, 0) @ half) * give[:, None]
        std = (gains * noise[..., None]).square().sum(1).sqrt() * self.deviations
        return half.square().sum(1) * give > 0.999, std

    def _solve(
        self, slopes: Tensor, give: Tensor, noise: Tensor, right: Tensor, binding: Tensor,
        with_root: bool = False,
    ) -> stacked.Solved:  # fmt: skip
        gram = (slopes * give[:, None]) @ slopes.mT
        own = (slopes.square() * give[:, None]).sum(2)
        used = binding & (own > 0)
        ridge = (noise + 1e-10 * own).where(used, 1.0)  # since identities may repeat one another
        eye = torch.eye(len(self.weights), dtype=gram.dtype, device=gram.device)
        gram = (gram + eye * ridge[:, None]).permute(1, 2, 0)
        return stacked.solve(lambda a, b: gram[a, b], (right * used).T, used.T, with_root)

    def _slopes(self, x: Tensor) -> Tensor:
        """Of each identity, for a move of one deviation; (rows, identities, terms)."""
        slopes, n = self.weights * self.deviations, self.n_sums
        sums = slopes[:n].expand(len(x), -1, -1)
        if not self.has_logs:
            return sums
        return torch.cat([sums, slopes[n:] / self._positive(x)[:, None]], 1)

    def _positive(self, x: Tensor) -> Tensor:
        return x.maximum(1e-9 * self.deviations)

    def _any(self, cells: Tensor) -> Tensor:
        return cells.double() @ (self.weights != 0).double().T > 0


def _weighed(x: Tensor, weights: Tensor) -> Tensor:
    """x @ weights.T, whose rounding would depend on the number of rows."""
    return (x[:, None] * weights).sum(2)

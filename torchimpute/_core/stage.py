"""One pass of the pipeline:  encoding -> estimators -> blend -> exact matches -> rules."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from . import parts
from .batch import Keys
from .blend import N_STRATA, Blend, Estimates
from .donors import Reference
from .encodings.encoding import Encoding
from .estimator import NO_VALUE, Chunk, Estimator, Prediction
from .marginals import Marginals
from .matches import Found, Matches
from .networks import Networks
from .noise import Noise, normal_scores
from .rules.rules import Rules


class Answer(NamedTuple):
    """The blend of the estimates."""

    z: Tensor  # (rows, features)
    variance: Tensor | None  # (rows, features) calibrated; None unless the chunk is `detailed`
    estimates: Estimates

    @staticmethod
    def of(prediction: Prediction) -> "Answer":
        """One estimator's first estimate, as it is."""
        z = prediction.estimates[:, 0]
        found = Estimates(z[:, None], [prediction], torch.zeros_like(z, dtype=torch.bool), None)
        return Answer(z, prediction.variance, found)


@dataclass(frozen=True, eq=False)
class Stage(parts.Part):
    """Its tensors are never changed in place."""

    name = "stage"

    encoding: Encoding
    marginals: Marginals
    estimators: tuple[Estimator, ...]  # those without a reach come first
    blend: Blend | None  # None where one estimator answers alone, as it sees fit
    rules: Rules
    matches: Matches | None = field(default=None, kw_only=True)

    def named_sizes(self) -> dict[str, int]:
        estimates = sum(each.n_estimates for each in self.estimators)
        sizes = {"features": len(self.encoding.source), "columns": len(self.encoding.first)}
        return sizes | {"estimates": estimates}

    def is_consistent(self) -> bool:
        if self.blend is None:
            return len(self.estimators) == 1
        in_order = self.estimators == (*self.row_wise, *self.contextual)
        strata = N_STRATA if self.contextual else 1
        return bool(self.row_wise) and in_order and len(self.blend.weights) == strata

    @cached_property
    def row_wise(self) -> tuple[Estimator, ...]:
        return tuple(each for each in self.estimators if each.reach is None)

    @cached_property
    def contextual(self) -> tuple[Estimator, ...]:
        """The estimators that read other rows of a gap's unit."""
        return tuple(each for each in self.estimators if each.reach is not None)

    @cached_property
    def reach(self) -> float | None:
        """In the stamps' unit: rows further than this from a row never change its result."""
        reaches = [self.rules.reach, *(each.reach for each in self.estimators)]
        return max((reach for reach in reaches if reach is not None), default=None)

    def together(self, keys: Keys) -> Keys:
        """The keys with one unit for all those whose rows inform one another."""
        found = (p for p in parts.within(self.contextual) if isinstance(p, Networks))
        return networks.joined(keys) if (networks := next(found, None)) else keys

    @cached_property
    def reference(self) -> Reference | None:
        """The rows that the stage holds, if it holds any."""
        return next((p for p in parts.within(self.row_wise) if isinstance(p, Reference)), None)

    @cached_property
    def rules_for_draws(self) -> Rules:
        """What only draws keep to is learnt when it is first needed, if the rows are at hand."""
        if self.rules.support or not self.reference:
            return self.rules
        return self.rules.learn(self.encoding, self.reference.values)

    @cached_property
    def encoded_quantiles(self) -> Tensor:
        """The random donors of draws; (quantiles, features)."""
        assert self.rules_for_draws.support is not None
        return self.encoding.encode(self.rules_for_draws.support.quantiles.T)[0]

    def near(self, x: Tensor) -> Self:
        """Its encoding and rules alone, on x's device, to look at rows without moving them."""
        if x.device == self.encoding.scale.device:
            return self
        if x.device not in self._copies:
            light = self.replace(estimators=(), blend=None, matches=None)
            with torch.inference_mode(False):
                self._copies[x.device] = light.to(x.device)
        return self._copies[x.device]

    @cached_property
    def _copies(self) -> dict[torch.device, Self]:
        return {}

    def adding(self, estimator: Estimator) -> Self:
        """With this estimator, in place of any of its kind, and no blend yet."""
        others = (each for each in self.estimators if each.name != estimator.name)
        ordered = sorted((*others, estimator), key=lambda e: (e.reach is not None, e.last_resort))
        return self.replace(estimators=tuple(ordered), blend=None)

    def swapping(self, estimator: Estimator) -> Self:
        """With this estimator in place of the one of its kind."""
        swapped = (estimator if e.name == estimator.name else e for e in self.estimators)
        return self.replace(estimators=tuple(swapped))

    def share_of(self, name: str) -> float:
        """A row-wise estimator's mean share of the weight that all of those have."""
        assert self.blend is not None
        weights = self.blend.weights.sum((0, 2)).split([e.n_estimates for e in self.estimators])
        sums = {e.name: float(own.sum()) for e, own in zip(self.row_wise, weights, strict=False)}
        return sums[name] / (sum(sums.values()) or 1)

    def estimate(self, chunk: Chunk) -> Estimates:
        """Ask each estimator. Those with a reach have answered already, for more rows."""
        predictions = [self._ask(each, chunk) for each in self.row_wise]
        values, unfounded = self.marginals.restrain(chunk, predictions)
        if not self.contextual:
            return Estimates(values, predictions, unfounded, None)
        predictions = [
            each if each.variance is None
            else each._replace(variance=each.variance.where(~unfounded, self.marginals.variance))
            for each in predictions
        ]  # fmt: skip
        others, remoteness = self.recall(chunk)
        values = torch.cat([values, *(each.estimates for each in others)], 1)
        predictions = self._on_local_scale(predictions + others, chunk)
        strata = 2 * remoteness + chunk.evidence.any(1, keepdim=True)
        return Estimates(values, predictions, unfounded & (remoteness == NO_VALUE), strata)

    def _on_local_scale(self, predictions: list[Prediction], chunk: Chunk) -> list[Prediction]:
        """An estimator with stages of its own has seen to that already."""
        spreads = (chunk.batch.prepared.get(f"{each.name}.spread") for each in self.contextual)
        if (spread := next((own for own in spreads if own is not None), None)) is None:
            return predictions
        factor = spread.square()
        return [
            own
            if own.variance is None or each.nests
            else own._replace(variance=own.variance * factor)
            for own, each in zip(predictions, self.estimators, strict=True)
        ]

    def _ask(self, estimator: Estimator, chunk: Chunk) -> Prediction:
        if not estimator.parametric:
            return estimator.predict(chunk)
        found = estimator.predict(chunk._replace(detailed=chunk.detailed and not self.reference))
        if found.variance is None:
            return found
        last = found.estimates[:, -1]
        cut = last - last.clamp(*self.marginals.ends)
        return found._replace(variance=found.variance + cut.square())

    def recall(self, chunk: Chunk) -> tuple[list[Prediction], Tensor]:
        """The predictions of the estimators with a reach, and each gap's least remoteness.

        Where one has no value of the unit to go on and a later one has, it defers to that one,
        and above all to one that reads other units.
        """
        found = [prepared(chunk, each) for each in self.contextual]
        for leader, i in itertools.product(list(found), range(len(found))):
            if leader.lead is not None and self.contextual[i].led:
                share = leader.lead if (firm := found[i].firm) is None else leader.lead * ~firm
                moved = found[i].estimates.lerp(leader.estimates[:, :1], share[:, None])
                found[i] = found[i]._replace(estimates=moved)
        beside = torch.zeros_like(chunk.observed, dtype=torch.uint8)
        classes = [beside if each.remoteness is None else each.remoteness for each in found]
        pairs = list(itertools.combinations(range(len(found)), 2))
        for i, j in pairs + [(i, j) for j, i in pairs if self.contextual[j].nests]:
            defers = (classes[i] == NO_VALUE) & (classes[j] < NO_VALUE)
            (estimates, variance, *_), later = found[i], found[j]
            if variance is not None and later.variance is not None:
                variance = later.variance.where(defers, variance)
            found[i] = Prediction(
                later.estimates[:, :1].where(defers[:, None], estimates), variance
            )
        return found, torch.stack(classes).amin(0)

    def predict(self, chunk: Chunk) -> Answer:
        if self.blend is None:
            (sole,) = self.estimators
            return Answer.of(sole.predict(chunk) if sole.reach is None else prepared(chunk, sole))
        found = self.estimate(chunk)
        z = self.blend.mean(found)
        if not chunk.detailed:
            return self._where_skipped(chunk, Answer(z, None, found))
        variance, calibration = self.blend.raw_variance(found, z), self.blend.calibration
        if calibration:
            neighbors = found.by_neighbors
            variance = calibration(variance, found.strata, neighbors and neighbors.distance)
        variance = torch.where(found.unfounded, self.marginals.variance, variance)
        if matches := self.matches:
            matches = matches if chunk.batch.draw_seeds is None else matches.for_draws()
            z, variance = matches.apply(self._matching(matches, chunk, found), z, variance)
        variance = variance.maximum(calibration.least) if calibration else variance
        answer = self._where_skipped(chunk, Answer(z, variance, found))
        return answer if chunk.batch.draw_seeds is not None else self._choose_levels(answer)

    def _where_skipped(self, chunk: Chunk, answer: Answer) -> Answer:
        """A gap that does not apply has a regression of its own, unless its unit has a value."""
        if (skips := self.rules.skips) is None or skips.targets is None:
            return answer
        cells = skips.at(chunk.batch.x)[:, self.encoding.source]
        if (strata := answer.estimates.strata) is not None:
            cells = cells & (strata >= 2 * NO_VALUE)
        z = chunk.z.where(chunk.observed, answer.z)
        z, variance = skips.predict(cells, chunk.observed, z, answer.variance)
        return answer._replace(z=z.where(cells, answer.z), variance=variance)

    def noise(self, chunk: Chunk, answer: Answer) -> Noise:
        """The last estimator's that has any, or else independent normal noise."""
        if (scores := chunk.batch.prepared.get("noise.scores")) is not None:
            return Noise(scores, chunk.batch.prepared.get("noise.numbers"))
        offers = (each.noise(chunk, answer) for each in reversed(self.row_wise))
        return next(filter(None, offers), None) or Noise(
            normal_scores(chunk.batch, chunk.z.shape[1])
        )

    def fill(self, chunk: Chunk, answer: Answer) -> Tensor:
        """The chunk's rows in the user's units, with their gaps filled."""
        filled = self.encoding.fill_in(chunk.batch.x, answer.z, answer.variance)
        return self.rules.apply(chunk.batch, self.encoding, filled)

    @property
    def needs_details(self) -> bool:
        """Whether a fill depends on its variance, as the mean of a log does."""
        return bool(self.encoding.log or self.encoding.scored or self.matches)

    def _matching(self, matches: Matches, chunk: Chunk, found: Estimates) -> Found:
        """A row that has lost its own donor is left out of its groups too."""
        own = found.by_neighbors.own if found.by_neighbors else None
        if own is None or self.reference is None:
            return matches.look_up(chunk.batch.x)
        x = self.reference.values[own].where(own[:, None] >= 0, torch.nan)
        return matches.look_up(chunk.batch.x, (x, *self.encoding.encode(x)))

    def _choose_levels(self, answer: Answer) -> Answer:
        """For a column of many levels: the likeliest one's scores, and its indicator's variance."""
        neighbors = answer.estimates.by_neighbors
        if not (neighbors and neighbors.levels) or answer.variance is None:
            return answer
        z, variance = answer.z.clone(), answer.variance.clone()
        raw = answer.z.detach() * self.encoding.scale
        for scores, candidates in zip(self.encoding.scored, neighbors.levels, strict=True):
            candidates = candidates.with_nearest(scores, raw) if self.contextual else candidates
            place, chance = candidates.likeliest(scores, raw)
            scale = self.encoding.scale[scores.features]
            z[:, scores.features] = scores.table[place, 1:] / scale
            variance[:, scores.features] = chance * (1 - chance) / scale.square()
        return answer._replace(z=z, variance=variance)


def prepared(chunk: Chunk, estimator: Estimator) -> Prediction:
    """The chunk's rows of what an estimator with a reach has predicted."""
    names = "estimates", "variance", "alpha", "remoteness", "lead", "firm"
    own: Any = {name: chunk.batch.prepared.get(f"{estimator.name}.{name}") for name in names}
    return Prediction(**own)

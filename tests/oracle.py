"""The methods in slow, obvious float64 NumPy, one row at a time. It imports nothing of the package.

Tables have NaN at their gaps. Sorts are full sorts and hat matrices are written out.
"""

import json

import numpy as np


def masked_distances(x, reference):
    """Over the columns that both rows have; infinite where there is none."""
    out = np.empty((len(x), len(reference)))
    for i, a in enumerate(x):
        for j, b in enumerate(reference):
            both = ~np.isnan(a) & ~np.isnan(b)
            out[i, j] = np.sqrt(np.sum((a[both] - b[both]) ** 2)) if both.any() else np.inf
    return out


def nearest(squares, k):
    """The k least finite squared distances' indices. A tie in float32 goes to the lower index.

    So does one among distances that are only rounding.
    """
    order = np.argsort(np.where(squares > 1e-20, squares, 0).astype(np.float32), kind="stable")
    return order[np.isfinite(squares[order])][:k]


def search(z, weights, wanted, donors, known, k):
    """One row's k nearest donors, among those that observed one of its wanted features."""
    squares = ((donors - z) ** 2 * weights).sum(1)
    if known is not None:
        squares[~known[:, wanted].any(1)] = np.inf
    return nearest(squares, k)


def condition(z, observed, mean, covariance):
    """One row with a Gaussian's conditional mean at its gaps, and the conditional covariance."""
    o, m = observed, ~observed
    slopes = np.linalg.solve(covariance[np.ix_(o, o)], covariance[np.ix_(o, m)])
    filled, spread = z.copy(), np.zeros_like(covariance)
    filled[m] = mean[m] + (z[o] - mean[o]) @ slopes
    spread[np.ix_(m, m)] = covariance[np.ix_(m, m)] - covariance[np.ix_(m, o)] @ slopes
    return filled, spread


def mixture(z, observed, learnt):
    """One row's estimates under the mixture and their variance, from the covariances."""
    o, means, rows = observed, learnt["centre"] + learnt["means"], []
    covariances = np.linalg.inv(learnt["precisions"])
    variances = np.einsum("mii->mi", covariances)
    rough = ((z - means) ** 2 / variances + np.log(variances))[:, o].sum(1)
    order = [0, *(1 + np.argsort(rough[1:], kind="stable"))]
    sizes = np.r_[learnt["counts"][1:].mean() if len(means) > 1 else 1, learnt["counts"][1:]]
    for m in order[:8]:
        filled, spread = condition(z, o, means[m], covariances[m])
        block, r = covariances[m][np.ix_(o, o)], (z - means[m])[o]
        distance = r @ np.linalg.solve(block, r)
        density = -np.linalg.slogdet(block)[1] / 2 - (10 + o.sum()) / 2 * np.log1p(distance / 10)
        taper = min(1, rough[order[8]] - rough[m]) if m and len(order) > 8 else 1
        factor = (10 + distance) / (10 + o.sum())
        first = learnt["centre"] + 0.3125 * ((rows[0][0] if rows else filled) - learnt["centre"])
        kept = first + min(1, np.sqrt(16 / factor)) * (filled - first)
        rows.append((filled, kept, factor * np.diag(spread), density, taper * sizes[m]))
    filled, kept, spread, odds, taper = map(np.array, zip(*rows, strict=True))
    if len(means) == 1:
        return filled, spread[0]
    soft, sharp = (taper * np.exp((odds - odds.max()) / t) for t in (3.5, 1.5))
    estimates = np.array([filled[0], np.average(kept, 0, soft), np.average(kept, 0, sharp)])
    return estimates, np.average(spread + (kept - estimates[2]) ** 2, 0, sharp)


def tikhonov(a, alpha):
    """(AᵀA + λI)⁻¹ Aᵀ, as the least-squares problem that it solves."""
    k, n = a.shape
    stacked = np.vstack([a, np.sqrt(alpha) * np.eye(n)])
    return np.linalg.lstsq(stacked, np.eye(k + n, k), rcond=None)[0]


def gcv(a, b, alpha):
    rest = np.eye(len(a)) - a @ tikhonov(a, alpha)
    return len(a) * np.sum((rest @ b) ** 2) / np.trace(rest) ** 2


def ridge_gcv(a, b, alpha="gcv"):
    """The coefficients at the λ with the least GCV, and that λ."""
    alphas = np.sum(a**2) * np.logspace(-8, 1, 37) if isinstance(alpha, str) else np.ravel(alpha)
    best = min(alphas, key=lambda alpha: gcv(a, b, alpha))
    return tikhonov(a, best) @ b, best


def published(x, reference, method, n_neighbors, alpha="gcv", weights="distance", standardize=True):
    """x filled by "knn", "lls" or "rlls" from the reference's complete rows; and their indices."""
    x, reference = x.astype(float), reference.astype(float)
    offset = np.nanmean(reference, 0) if standardize else 0.0
    scale = np.nanstd(reference, 0) if standardize else 1.0
    complete = np.flatnonzero(~np.isnan(reference).any(1))
    donors, z = (reference[complete] - offset) / scale, (x - offset) / scale
    neighbors = np.full((len(x), min(n_neighbors, len(donors))), -1)
    for i, row in enumerate(z):
        gaps = np.isnan(row)
        if not gaps.any():
            continue
        squares = ((donors[:, ~gaps] - row[~gaps]) ** 2).sum(1)
        near = nearest(squares, n_neighbors)
        y, a, b = row[~gaps], donors[near][:, ~gaps], donors[near][:, gaps]
        if method == "lls":
            row[gaps] = y @ np.linalg.lstsq(a, b, rcond=1e-9)[0]
        elif method == "rlls":
            row[gaps] = y @ ridge_gcv(a, b, alpha)[0]
        elif weights == "uniform":
            row[gaps] = b.mean(0)
        elif squares.min() == 0:
            row[gaps] = b[squares[near] == 0].mean(0)
        else:
            row[gaps] = np.average(b, 0, 1 / squares[near])
        neighbors[i] = complete[near]
    return np.where(np.isnan(x), z * scale + offset, x), neighbors


def learnt(imputer):
    """The arrays in an imputer's state_dict, each under the last word of its key."""
    state = {key: tensor.cpu().numpy() for key, tensor in imputer.state_dict().items()}
    state = {".".join(key.split(".")[-2:]): array for key, array in state.items()}
    source, level, offset, scale = (
        state[f"encoding.{name}"] for name in ("source", "level", "offset", "scale")
    )
    if "reference.values" in state:
        cells = state["reference.values"][:, source]
        known = ~np.isnan(cells) | (scale == 0)
        donors = np.where(np.isnan(level), cells, cells == level) - offset
        donors = np.divide(donors, scale, out=np.zeros_like(donors), where=scale > 0)
        donors[~known] = state["reference.donors"]  # only the guesses are stored
        state |= {"reference.donors": donors, "reference.known": known}
    named = {key.rpartition(".")[2]: array for key, array in state.items()}
    absent = dict.fromkeys(("donors", "known", "relevance", "precisions"), np.zeros(0))
    stage = json.loads(state["header"].tobytes())["model"]["stages"]["stage"]
    return (
        absent
        | named
        | {
            "blend": state["blend.weights"][0],  # the mixture's, the neighbours', the mean's
            "bounds": state["encoding.bounds"],
            "average": state["marginals.mean"],
            "gain": state["calibration.gain"][0],
            "floor": state["calibration.floor"][0],
            "reach": stage["blend"]["calibration"]["reach"],
        }
    )


def default(x, learnt, n_neighbors=64, relative=True):
    """x filled by the default method, given what `fit` has `learnt`.

    Returns the values, their standard deviations and the neighbours. Every incomplete row needs
    some evidence, and no cell may be an outlier.
    """
    source, level, offset, scale = (learnt[n] for n in ("source", "level", "offset", "scale"))
    low, high = (learnt["bounds"][:, source] - offset) / scale
    k = min(n_neighbors, len(learnt["donors"]))
    values, std, neighbors = x.astype(float), np.zeros(x.shape), np.full((len(x), k or 1), -1)
    for i, row in enumerate(values):
        gaps = np.isnan(row[source])
        if not gaps.any():
            continue
        z = (np.where(np.isnan(level), row[source], row[source] == level) - offset) / scale
        z, found, near, distance = np.where(gaps, 0, z), [], [], 0
        if learnt["precisions"].size:
            own, variance = mixture(z, ~gaps, learnt)
            found.append((own, variance + (own[-1] - own[-1].clip(low, high)) ** 2))
        if k:
            *own, near, distance = _by_neighbors(z, gaps, learnt, k, relative)
            found.append(own)
        estimates = np.vstack([*(each for each, _ in found), learnt["average"]])
        scatter = found[-1][1]  # the neighbours', if there are any
        estimates = np.clip(estimates, low, high)
        blended = (learnt["blend"] * estimates).sum(0)
        disagreement = (learnt["blend"] * (estimates - blended) ** 2).sum(0)
        gain, floor = learnt["gain"], learnt["floor"]
        beyond = max(0, distance - learnt["reach"]) ** 2 * learnt["variance"]
        beyond += np.maximum(1 - gain, 0) * np.maximum(
            scatter + disagreement - learnt["ceiling"], 0
        )
        variance = np.maximum(gain * (scatter + disagreement) + floor + beyond, learnt["least"])
        deviation = np.sqrt(variance) * scale
        raw = blended * scale + offset
        for column in np.flatnonzero(np.isnan(row)):
            own = np.flatnonzero(source == column)
            best = own[raw[own].astype(np.float32).argmax()]
            row[column] = raw[best] if np.isnan(level[best]) else level[best]
            std[i, column] = deviation[best]
        neighbors[i, : len(near)] = learnt["rows"][near] if k else []
    return values, std, neighbors


def _by_neighbors(z, gaps, learnt, k, relative):
    """One encoded row's estimates, its residuals' variance, its neighbours, and their distance."""
    donors, relevance = learnt["donors"], learnt["relevance"]
    known = learnt["known"] if learnt["known"].size else np.ones(donors.shape, bool)
    weights = np.where(gaps, 0.0, (relevance[gaps] + 0.2).sum(0) if relevance.size else 1.0)
    weights /= weights.max()
    near = search(z, weights, gaps, donors, known, k + 1)
    squares = ((donors[near] - z) ** 2 * weights).sum(1)
    edge = squares.max() * (1.001 if len(near) > k else 2)
    found, near = len(near), near[:k]
    shares = 1 - squares[:k] / edge if edge else np.ones(len(near))
    shares /= shares.sum()
    differences = (donors[near] - z)[:, ~gaps]

    estimates, scatter = np.zeros((3, len(z))), np.zeros(len(z))
    for j in np.flatnonzero(gaps):
        target, design = donors[near, j], differences * np.sqrt(weights[~gaps])
        fit, residuals = _soft_ridge(design, target, shares, learnt["alphas"], relative)
        spans = np.abs(differences) @ np.sqrt(relevance[j] if relevance.size else ~gaps)[~gaps]
        spans = spans / (shares @ spans) if spans.any() else spans
        voice = np.minimum(shares * found, 1)
        if learnt["known"].size:
            voice = voice * (known[near, j] + 1e-6)
        votes = voice * np.exp(-8 * np.minimum(spans, 20))
        corrected = fit + votes @ residuals / (votes.sum() + 0.05)
        estimates[:3, j] = fit, corrected, np.average(target, weights=votes)
        scatter[j] = np.average(residuals**2, weights=voice)
    return estimates, scatter, near, np.sqrt(squares[0] / (weights @ learnt["variance"]))


def _soft_ridge(design, target, shares, alphas, relative):
    """A weighted ridge with a free intercept, averaged over λ: its value at 0, and residuals."""
    count = 1 / np.sum(shares**2)
    root = np.sqrt(shares * count)
    centre, level = shares @ design, shares @ target
    a, b = (design - centre) * root[:, None], (target - level) * root
    slopes, scores = [], []
    for alpha in alphas * ((np.sum(a**2) or 1) if relative else 1):
        solver = tikhonov(a, alpha)
        hat = a @ solver
        free = max(1 - 1.4 * (1 + np.trace(hat)) / count, 1e-3)
        slopes.append(solver @ b)
        scores.append(-count / 2 * np.log((np.sum((b - hat @ b) ** 2) + 1e-100) / free**2))
    slope = np.average(slopes, 0, np.exp(scores - np.max(scores)))
    return level - centre @ slope, target - level - (design - centre) @ slope

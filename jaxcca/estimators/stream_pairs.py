"""From a stream's learnt columns to ordered pairs, measured on its rows."""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ..core.checks import InputError
from ..learning.stream import Stream, Views
from ..problems.basis import leading_signs
from ..problems.moments import stacked_root

# Combinations of the learnt variates that are shorter than this, relatively, are rounding.
_RANK_TOLERANCE = 1e-9
# Replay stops when the total correlation moves by less than a share of itself. The share
# grows with the rows, and so with the price of another pass, between these limits.
_TOLERANCE_PER_ROW, _TOLERANCES = 1e-7, (2e-4, 1e-2)
_FEWEST_STEPS, _MANY_STEPS, _MOST_STEPS = 64, 4000, 50_000
# After many steps, only such a rise in the mean correlation is worth as many again.
_CLEAR_GAIN = 0.003
_BORROWED_ROWS = 500
_CHUNK_BYTES = 2**21


class Pairs(NamedTuple):
    correlations: np.ndarray
    x: np.ndarray
    y: np.ndarray
    x_mean: np.ndarray
    y_mean: np.ndarray


class _Span(NamedTuple):
    """The singular value decomposition of one view's variates, cut to their rank."""

    basis: np.ndarray
    lengths: np.ndarray
    axes: np.ndarray


def pairs_on_rows(stream: Stream, p: int, X: np.ndarray, Y: np.ndarray) -> Pairs:
    """Measured exactly, on all of the stream's rows."""
    x, y = _raw_weights(stream)
    root = np.empty((0, 2 * x.shape[1]))
    for chunk in _centred_chunks((X, Y), tuple(tally.mean for tally in stream.tallies)):
        root = stacked_root(root, np.hstack([chunk[0] @ x, chunk[1] @ y]))
    return _pairs(stream, p, root)


def pairs_on_sketch(stream: Stream, p: int, unsketched: int = 0) -> Pairs:
    """If the sketches never saw the first `unsketched` rows, the later ones stand in for them."""
    views = list(zip(stream.sketches, _raw_weights(stream), strict=True))
    # While those are few, the learner's own moments make up their number.
    borrowed = min(unsketched, _BORROWED_ROWS)
    growth = (stream.rows - 1) / (stream.rows - 1 - unsketched + borrowed)

    def root(second: bool) -> np.ndarray:
        parts = []
        if borrowed:
            variances, axes = np.linalg.eigh(stream.learner.moments)
            parts.append((axes * np.sqrt(borrowed * variances.clip(0))).T)
        if stream.sketches[0].blocks:
            parts.append(np.hstack([own.variates(w, second=second) for own, w in views]))
        return stacked_root(*parts) * np.sqrt(growth)

    second_rows = len(stream.sketches[0].second) * stream.batch_size
    guide = _guide(stream, root(True), second_rows**-0.5) if second_rows else None
    return _pairs(stream, p, root(False), guide)


def settle(
    stream: Stream,
    views: Views,
    means: Views,
    measure: Callable[[Stream], Pairs],
    earlier: float = np.inf,
) -> tuple[Stream, Pairs]:
    """Learn again from the rows of `views`, until doubling the steps no longer changes the result.

    `earlier` is the total correlation after half of the steps so far, if it is known.
    """
    pairs, draw = measure(stream), None
    tolerance = np.clip(_TOLERANCE_PER_ROW * stream.rows, *_TOLERANCES)
    while not stream.learner.diverged:
        total, steps = pairs.correlations.sum(), int(stream.learner.steps)
        gain = (total - earlier) / len(pairs.correlations)
        if abs(total - earlier) <= tolerance * total or (
            steps >= _MANY_STEPS and gain < _CLEAR_GAIN
        ):
            break
        if steps >= _MOST_STEPS:
            warnings.warn(
                f"the correlations were still rising after {steps:,} steps, and are below the best "
                "possible. Remove nearly collinear columns, raise learning_rate, or use CCA",
                ConvergenceWarning,
                stacklevel=3,
            )
            break
        draw = draw or _sampler(stream, views, means)
        stream = stream.replayed(draw, max(steps, _FEWEST_STEPS))
        earlier, pairs = total, measure(stream)
    return stream, pairs


def _sampler(stream: Stream, views: Views, means: Views) -> Callable[[int], Views]:
    """Draws long rows more often, and shortens them to match, which keeps the moments.

    Rare rows and outliers then reach the learner in many small steps, and not in a few that
    it would cap. Drawing with replacement keeps a batch's rows independent, however few there are.
    """
    squares = [tally.inverse_scale**2 for tally in stream.tallies]
    lengths = np.concatenate(
        [
            sum(block**2 @ s / len(s) for block, s in zip(chunk, squares, strict=True))
            for chunk in _centred_chunks(views, means)
        ]
    )
    odds = 1 + lengths / lengths.mean()
    edges, shrink = odds.cumsum(), np.sqrt(2 * len(odds) / stream.rows / odds)[:, None]
    random = np.random.default_rng(stream.seed)

    def draw(count: int) -> Views:
        rows = edges.searchsorted(random.uniform(0, edges[-1], count))
        return tuple((v[rows] - mean) * shrink[rows] for v, mean in zip(views, means, strict=True))

    return draw


def _centred_chunks(views: Views, means: Views) -> Iterator[Views]:
    height = max(1, _CHUNK_BYTES // sum(view[0].nbytes for view in views))
    for first in range(0, len(views[0]), height):
        yield tuple(v[first : first + height] - m for v, m in zip(views, means, strict=True))


def _raw_weights(stream: Stream) -> Views:
    views = zip(stream.learner.average, stream.tallies, strict=True)
    return tuple(np.asarray(w) * tally.inverse_scale[:, None] for w, tally in views)


def _guide(stream: Stream, root: np.ndarray, error: float) -> np.ndarray:
    """Whitened cross-moments to choose pairs by, from the second sketch's `root`.

    The learner's own moments have less noise, but they favour the latest rows. So they are
    corrected wherever the sketch differs from them by more than its standard `error` explains.
    """
    x, y = (_span(own, stream.rows) for own in np.hsplit(root, 2))
    recent = _coherence(np.asarray(stream.learner.moments))
    left, gaps, right = np.linalg.svd(x.axes @ x.basis.T @ y.basis @ y.axes.T - recent)
    return recent + left * np.where(gaps > 3 * error * len(gaps) ** 0.5, gaps, 0) @ right


def _pairs(stream: Stream, p: int, root: np.ndarray, guide: np.ndarray | None = None) -> Pairs:
    """The best pairs within the learnt columns, or as many as exist if that is under p.

    They are measured by `root.T @ root`, the scatter of those columns' variates, and chosen
    by it too unless there is a `guide`.
    """
    roots = np.hsplit(root / np.sqrt(stream.rows - 1), 2)
    (u, x_lengths, x_axes), (v, y_lengths, y_axes) = (_span(own, stream.rows) for own in roots)
    measured = u.T @ v
    guide = measured if guide is None else x_axes.T @ guide @ y_axes
    left, _, right = np.linalg.svd(guide, full_matrices=False)
    left, right = left[:, :p], right[:p].T
    correlations = np.sum(left * (measured @ right), axis=0)
    right = right * np.where(correlations < 0, -1, 1)
    order = np.argsort(-np.abs(correlations), kind="stable")
    mixes = x_axes / x_lengths @ left[:, order], y_axes / y_lengths @ right[:, order]
    varies = stream.tallies[0].inverse_scale[:, None] > 0
    signs = leading_signs(np.dot(stream.learner.average[0], mixes[0]) * varies)
    x, y = (w @ (mix * signs) for w, mix in zip(_raw_weights(stream), mixes, strict=True))
    x_mean, y_mean = (tally.mean for tally in stream.tallies)
    return Pairs(np.minimum(np.abs(correlations[order]), 1), x, y, x_mean, y_mean)


def _span(root: np.ndarray, rows: int) -> _Span:
    basis, lengths, axes = np.linalg.svd(root, full_matrices=False)
    rank = min(np.count_nonzero(lengths > _RANK_TOLERANCE * lengths[0]), rows - 1)
    if not rank:
        raise InputError("every column of X, or of Y, has been constant so far")
    return _Span(basis[:, :rank], lengths[:rank], axes[:rank].T)


def _coherence(moments: np.ndarray) -> np.ndarray:
    """The cross-moments of two sets of variates, each whitened by its symmetric root."""
    width = len(moments) // 2
    whiten = []
    for gram in (moments[:width, :width], moments[width:, width:]):
        variances, axes = np.linalg.eigh(gram)
        # The ridge keeps spare columns that have shrunk to noise out of the choice.
        whiten.append(axes / np.sqrt(variances + 0.01 * variances.mean() + 1e-300) @ axes.T)
    return whiten[0] @ moments[:width, width:] @ whiten[1]

"""Running means and scatter of a stream's columns, and the evidence that it is not shuffled."""

from typing import NamedTuple

import numpy as np

# A shuffled stream passes the bound on its chi-squared statistic with odds below exp(-this).
_SURPRISE = 14
# Batches that differ by less than this share of the variance do not mislead the learner.
_HARMLESS_SHARE = 0.05
_PROBE_EVERY = 4  # batches


class Tally(NamedTuple):
    """Everything is summed batch by batch, in order, so the calls' sizes change no bit."""

    rows: int
    batches: int
    shift: np.ndarray  # the first row: a constant column then stays exactly constant
    total: np.ndarray  # of the rows less the shift
    scatter: np.ndarray
    between: np.ndarray  # the part of the scatter that lies between the batches' means

    @classmethod
    def empty(cls, first_row: np.ndarray) -> "Tally":
        zero = np.zeros(len(first_row))
        return cls(0, 0, first_row.copy(), zero, zero, zero)

    @property
    def mean(self) -> np.ndarray:
        return self.shift + self.total / self.rows

    @property
    def inverse_scale(self) -> np.ndarray:
        return _inverse_scale(self.scatter, self.rows)

    def centre(self, batches: np.ndarray, out: np.ndarray) -> tuple["Tally", np.ndarray]:
        """Count batches of shape (batch, row, column), and write them to `out`, centred.

        As in Welford's update, the cross-products of all rows so written add up to the
        scatter about the final mean. Also returns the inverse scales after each batch.
        """
        count, size = batches.shape[:2]
        np.subtract(batches, self.shift, out=out)
        sums = np.ones(size) @ out
        totals = _running(self.total, sums)
        before = self.rows + size * np.arange(count)[:, None]
        steps = (sums / size - totals[:-1] / np.maximum(before, 1)) * np.sqrt(
            before / (before + size)
        )
        out -= (sums / size - steps)[:, None]
        scatters = _running(self.scatter, np.einsum("bij,bij->bj", out, out))
        between = _running(self.between, size * steps**2)
        latest = (part[-1].copy() for part in (totals, scatters, between))
        tally = Tally(self.rows + count * size, self.batches + count, self.shift, *latest)
        return tally, _inverse_scale(scatters[1:], before + size)

    @property
    def drifts(self) -> bool:
        """Whether batches' means differ by more than shuffling explains, and enough to matter.

        This is an analysis of variance. Shuffling gives its share the same mean whatever the
        tails: an outlier adds as much to the scatter between batches as any row does.
        """
        if (self.between <= _HARMLESS_SHARE * self.scatter).all():
            return False
        varies, freedom = self.scatter > 0, self.batches - 1
        shares = self.between[varies] / self.scatter[varies]
        surprise = _SURPRISE + np.log(len(shares))
        chance = (freedom + 2 * np.sqrt(freedom * surprise) + 2 * surprise) / (self.rows - 1)
        # In a single column, a few outliers may share a batch by luck.
        luck = 4 * self.batches / self.rows
        return bool(max(shares.mean(), shares.max() - luck) > chance + _HARMLESS_SHARE)


class Probe(NamedTuple):
    """Frozen weights, and a tally of whether their variates agree in later rows.

    It shows a change in the relation between the views, which the columns' means may not.
    """

    weights: tuple[np.ndarray, ...]
    centres: tuple[np.ndarray, ...]  # of the variates
    agreement: Tally

    @classmethod
    def of(cls, weights: tuple[np.ndarray, ...], tallies: tuple[Tally, ...]) -> "Probe":
        raw = tuple(w * t.inverse_scale[:, None] for w, t in zip(weights, tallies, strict=True))
        centres = tuple(t.mean @ w for w, t in zip(raw, tallies, strict=True))
        return cls(raw, centres, Tally.empty(np.zeros(1)))

    def shown(self, views: tuple[np.ndarray, ...], earlier_batches: int) -> "Probe":
        first = -earlier_batches % _PROBE_EVERY
        if first >= len(views[0]):
            return self
        parts = zip(views, self.weights, self.centres, strict=True)
        u, v = (view[first::_PROBE_EVERY] @ w - centre for view, w, centre in parts)
        signs = np.sign(np.einsum("bij,bij->bi", u, v))[..., None]
        return self._replace(agreement=self.agreement.centre(signs, signs)[0])


def _running(start: np.ndarray, terms: np.ndarray) -> np.ndarray:
    return np.concatenate([start[None], terms]).cumsum(axis=0)


def _inverse_scale(scatter: np.ndarray, rows: int | np.ndarray) -> np.ndarray:
    """One over the standard deviation, and zero for a constant column."""
    return np.sqrt(rows - 1) / np.sqrt(np.where(scatter > 0, scatter, np.inf))

"""Moving the modes of several batches onto one another, as in robust point matching (Chui and Rangarajan 2003).

Matches come from unbalanced optimal transport (Chizat et al. 2018), and the moves from a Gaussian process that starts
rigid and is then relaxed. Squared distances are in units of the noise: a cell lies 1 from the mean of its type.
docs/batches.md describes the method.
"""

from enum import IntEnum

import torch
from torch import Tensor

from mufacet._embedding.batch_correction import beyond_composition
from mufacet._embedding.modes import Modes

# How far a batch may bend in each round, as a multiple of the mismatch that a shift alone leaves.
FLEXIBILITY = (0.0, 0.0, 0.3, 1.0, 3.0, 9.0, 9.0)
# Modes move alike, and share one unit of mass, within these squared distances.
SMOOTHNESS = 4.0
KINSHIP = 1.5
# The squared distance by which the same mode differs between two samples by chance. It is also the blur of a match.
CHANCE = 0.1
# The price of leaving a mode without a match, as a multiple of the mismatch: for a narrow batch and for a broad one.
PRICE = (0.1, 2.0)
# A batch is narrow or broad beside another below and above these ratios of the variance between their modes.
BREADTH = (0.3, 0.6)
# A mode of this many cells counts half.
FEW_CELLS = 10
N_SINKHORN_STEPS = 20
# A move that is longer than the noise could take cells to another type.
FAR = 1.0
# A narrow batch is not moved onto a type unless it shows this share of what marks the type.
MIN_SHOWN = 0.4


class Doubt(IntEnum):
    """What the data could not settle about a batch."""

    NONE = 0
    BENT = 1  # Some of its types lie as far from their matches as related types do from one another.
    UNCONFIRMED = 2  # It was moved much further than its own modes are apart, so nothing confirms the match.
    HELD = 3  # It looks like a type of its own, and was not moved.


class Registration:
    """The modes of some batches. With ``fixed``, the last batch stays where it is and the others match it alone.

    ``blocks`` (dimensions by modalities) marks each modality's columns, and ``noise`` holds each column's variance.
    """

    def __init__(self, batches: list[Modes], blocks: Tensor, noise: Tensor, *, fixed: bool) -> None:
        self.centers, self.sizes, self.known = (torch.cat(parts) for parts in zip(*batches, strict=True))
        self.blocks, self.fixed, self.counts = blocks, fixed, [len(modes.sizes) for modes in batches]
        self.batch = torch.repeat_interleave(torch.tensor(self.counts))
        self.members = torch.eye(len(batches), dtype=torch.float64)[self.batch]
        self.same = self.members @ self.members.T
        self.n_cells = self.sizes @ self.members
        # Distances over the modalities that two modes share are scaled up to all modalities.
        self.overlap = (self.known * noise) @ self.known.T / noise.sum()
        self.has = (self.members.T @ self.known > 0).double()
        self.pairs = (self.has @ self.has.T > 0).fill_diagonal_(False)
        if fixed:
            self.pairs[:-1, :-1] = False

        # A type weighs about the same however many cells it has, so that its share of a batch has little say.
        self.distances = self._distances(self.centers)
        mass = self.sizes**1.3 / (self.sizes + FEW_CELLS)
        mass /= (self.same * (-self.distances / KINSHIP).exp()).sum(1).clamp_min(1)
        self.mass = mass / (self.same @ mass)
        self.means = self._batch_means(self.centers)
        self.centered = (self.centers - self.means[self.batch]) * self.known
        # The variance between a batch's modes (rows), in the modalities that another batch (columns) has too.
        self.breadth = self._batch_means(self.centered.square()) @ self.has.T + CHANCE
        ratio = torch.minimum(self.breadth / self.breadth.T, self.breadth.T / self.breadth)
        self.alike = ((ratio - BREADTH[0]) / (BREADTH[1] - BREADTH[0])).clamp(0, 1)

    def solve(self) -> tuple[list[Tensor], Tensor]:
        """Give what to subtract from the modes of each batch, and each batch's :class:`Doubt`."""
        middle = self.means[-1] if self.fixed else self.means.sum(0) / self.has.sum(0).clamp_min(1)
        differences = (self.means - middle) * self.has * (self.has[-1] if self.fixed else 1)
        moves = beyond_composition(differences, self._spread(torch.ones_like(self.n_cells)))[self.batch]
        for flexibility in FLEXIBILITY:
            matches, mismatch = self._match(self.centers - moves)
            if not flexibility:
                misfit, alone = self._over_partners(mismatch), self._nearest_partner(moves)
                bending = self._over_partners((mismatch - 0.9 * CHANCE) * self.alike)
            moves = self._moves(matches / self._by_mode(mismatch), flexibility * bending)
        moves += self._responses(moves)
        held = self._hold(moves)
        # Either the whole batch was bent far, or a mode that stood out from the rest was.
        is_joined = (alone > (3 * misfit).clamp_min(FAR)[self.batch]) & (self._nearest_partner(moves) < FAR / 2)
        is_bent = (is_joined * self.sizes) @ self.members > 2 * FEW_CELLS
        is_bent |= bending > (self.breadth.diagonal() / 4).clamp_min(FAR)
        doubts = torch.where(self._is_unconfirmed(moves, misfit), Doubt.UNCONFIRMED, is_bent * Doubt.BENT)
        doubts[held] = Doubt.HELD
        return list(moves.split(self.counts)), doubts

    def _match(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Give the matches (modes by modes; a pair of batches sums to one) and each pair's usual squared distance."""
        cost = self._distances(positions)
        nearest = -self._largest(-cost)
        mismatch = (self.members.T @ (self.mass[:, None] * (nearest + CHANCE).log())).exp()
        mismatch = torch.minimum(mismatch, mismatch.T)
        # The worse the batches fit, the less a plain distance says, and the more each mode is pressed to find a match.
        price = (PRICE[0] + (PRICE[1] - PRICE[0]) * self.alike) * (mismatch - CHANCE)
        blur = CHANCE + 0.03 * mismatch
        kernel = ((self._by_mode(mismatch) - cost) / self._by_mode(blur)).clamp(-200, 200).exp() * self.mass
        exponent, scaling = (price / (price + blur))[self.batch], torch.ones_like(nearest)
        for _ in range(N_SINKHORN_STEPS):
            scaling = (scaling * ((kernel * scaling.T[self.batch]) @ self.members) ** -exponent).sqrt()
        plan = kernel * self.mass[:, None] * scaling.T[self.batch] * scaling[:, self.batch]
        # Only mutual best matches count, or two types that share a partner would be drawn together.
        best = plan / self._largest(plan).clamp_min(1e-300)[:, self.batch]
        plan *= (best * best.T) ** 3 * self._by_mode(self.pairs) * (self.overlap > 0)
        return plan / self._by_mode(self.members.T @ plan @ self.members).clamp_min(1e-300), mismatch

    def _moves(self, springs: Tensor, bending: Tensor) -> Tensor:
        """Give the posterior mean of the moves, where ``springs`` is the precision with which two modes coincide."""
        linear = self.centered @ self.centered.T / self.breadth.diagonal().mean()
        shape = (-self.distances / SMOOTHNESS).exp() + linear
        # A shift is nearly free. Its prior leaves the average cell where it is.
        shift = 1e3 * self.n_cells.max() / self.n_cells
        prior = self.same * (shift[self.batch] + bending[self.batch] * shape)
        if self.fixed:
            prior[self.batch == self.batch[-1]] = 0
        else:
            springs = springs / self.pairs.sum(1).max().clamp_min(1)
        moves = torch.zeros_like(self.centers)
        for columns in self.blocks.T.bool():
            known = self.known[:, columns][:, 0]
            edges = springs * known * known[:, None]
            laplacian = torch.diag(edges.sum(1)) - edges
            system = torch.eye(len(prior)) + laplacian @ prior
            moves[:, columns] = prior @ torch.linalg.solve(system, laplacian @ self.centers[:, columns])
        return moves

    def _responses(self, moves: Tensor) -> Tensor:
        """Join modes that are left without a match, and differ only in how strongly they respond to their batches."""
        positions, shifts = self.centers - moves, self._batch_means(moves)
        cost = self._distances(positions)
        lonely = (-self._largest(-cost) > FAR)[:, self.batch]
        # How far each mode lies beyond each other one, as a multiple of the shift between their batches.
        products = (positions * self.known) @ shifts.T
        products = (products.gather(1, self.batch[:, None]) - products)[:, self.batch]
        lengths = self._by_mode(torch.cdist(shifts, shifts).square())
        beyond = (products + products.T) / lengths.clamp_min(1e-12)
        across = cost - beyond.square() * lengths
        able = lonely & lonely.T & self._by_mode(self.pairs) & (across < FAR / 2) & (beyond > -1) & (beyond < 2)
        likeness = torch.where(able, -across, -torch.inf)
        pull = (able & (likeness == self._largest(likeness)[:, self.batch])) * self.n_cells[self.batch]
        if self.fixed:
            pull[self.batch == self.batch[-1]] = 0
        pulls, own = pull @ self.known, 0 if self.fixed else self.n_cells[self.batch, None]
        return (pulls * positions - pull @ (positions * self.known)) * self.known / (pulls + own).clamp_min(1)

    def _hold(self, moves: Tensor) -> Tensor:
        """Take back the moves of narrow batches that seem to be types of their own, and mark those batches."""
        shifts, held = self._batch_means(moves), torch.zeros(len(self.counts), dtype=torch.bool)
        narrow = ((self.alike < 0.5) & (self.breadth < self.breadth.T) & self.pairs).any(1)
        broad = ~narrow
        if self.fixed:
            narrow[-1], broad[:-1], broad[-1] = False, False, True
        if not broad.any():
            return held
        usual = torch.cdist(shifts[broad], shifts[broad]).max() ** 2 if broad.sum() > 1 else torch.inf
        positions = self.means - shifts
        middle = positions[broad].sum(0) / self.has[broad].sum(0).clamp_min(1)
        for batch in torch.nonzero(narrow)[:, 0].tolist():
            steps = (shifts[batch] - shifts[broad]) * self.has[batch]
            step = steps[steps.square().sum(1).argmin()]
            # What sets the matched type apart from the average one, and how much of that the batch shows unmoved.
            marks = (positions[batch] - middle) * self.has[batch]
            length, shown = step.square().sum(), (marks + step) @ marks / marks.square().sum().clamp_min(1e-12)
            is_unmarked = shown < MIN_SHOWN and marks.square().sum() > self.breadth[batch, batch]
            if length > FAR and (length > 4 * usual or is_unmarked):
                moves[self.batch == batch], held[batch] = shifts[batch] - step, True
        return held

    def _is_unconfirmed(self, moves: Tensor, misfit: Tensor) -> Tensor:
        shifts, breadth, weights = self._batch_means(moves), self.breadth.diagonal(), self.pairs * self.n_cells
        others = weights @ shifts / weights.sum(1, keepdim=True).clamp_min(1)
        travel = ((shifts - others) * self.has).square().sum(1)
        widest = (self.breadth.T * self.pairs).amax(1)
        # A match is confirmed by the likeness of two arrangements of types, and a narrow batch has none to show.
        is_narrow, is_unlike = breadth < BREADTH[1] * widest, misfit > breadth / 4
        limit = torch.where(
            is_narrow, torch.maximum(widest / 3, breadth), torch.where(is_unlike, 3 * breadth, torch.inf)
        )
        return travel > limit.clamp_min(FAR)

    def _nearest_partner(self, moves: Tensor) -> Tensor:
        """Give each moved mode's squared distance from the nearest mode of any batch that it is matched with."""
        return torch.where(self._by_mode(self.pairs), self._distances(self.centers - moves), torch.inf).amin(1)

    def _distances(self, positions: Tensor) -> Tensor:
        values = positions * self.known
        squares = values.square() @ self.known.T
        distances = (squares + squares.T - 2 * values @ values.T).clamp_min(0) / self.overlap.clamp_min(1e-12)
        return torch.where(self.overlap > 0, distances, 1e3)

    def _spread(self, batches: Tensor) -> Tensor:
        """Give the mean covariance of the modes within the marked batches."""
        return self.centered.T @ (self.centered * (self.mass * batches[self.batch])[:, None]) / batches.sum()

    def _batch_means(self, values: Tensor) -> Tensor:
        weights = self.mass[:, None] * self.known
        return self.members.T @ (weights * values) / (self.members.T @ weights).clamp_min(1e-300)

    def _largest(self, values: Tensor) -> Tensor:
        """Give, from modes by modes, each mode's largest value within each batch."""
        return torch.stack([part.amax(1) for part in values.split(self.counts, dim=1)], dim=1)

    def _by_mode(self, by_batch: Tensor) -> Tensor:
        return by_batch[self.batch][:, self.batch]

    def _over_partners(self, by_pair: Tensor) -> Tensor:
        return (by_pair * self.pairs).sum(1) / self.pairs.sum(1).clamp_min(1)

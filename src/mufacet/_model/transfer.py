"""From a trained model and a query to labels, their confidence and each cell's novelty, for both models."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import torch

from mufacet._data.chunk import Chunk
from mufacet._data.dataset import Dataset, stratified_rows
from mufacet._embedding.joint import JointSpace
from mufacet._mapping.atlas import Atlas
from mufacet._mapping.classifier import Examples, calibrated, combined, example_rows, refined
from mufacet._mapping.survey import CHUNK_SIZE, AdaptedDataset, Survey, drift_of
from mufacet._model.projection import Projection
from mufacet._model.reference import N_NEIGHBORS, Reference, Voters
from mufacet._runtime import limits
from mufacet._runtime.devices import computing

if TYPE_CHECKING:
    from mufacet._model.base import MultiomeModel

MAX_NOVELTY = 0.95
# A query that has this share of a modality's features counts as having them all.
COMPLETE = 0.95
# A plot shows this many reference cells, from so many dimensions.
N_SHOWN, N_SHOWN_DIMENSIONS = 2_000, 20


def linear_encodings(joint: JointSpace, cells: Chunk) -> torch.Tensor:
    """Give cells by modalities by joint columns, where each modality has its linear scores and predicts nothing."""
    scores = torch.cat([pca.transform(cells.counts[name]) for name, pca in joint.pcas.items()], dim=1)
    owner = np.repeat(np.arange(len(joint.names)), joint.widths)
    return scores[:, None] * scores.new_tensor(owner == np.arange(len(joint.names))[:, None])


class Source(NamedTuple):
    """A model's view of cells that are ready to be embedded: its own, or a query's after :meth:`Survey.of`."""

    model: "MultiomeModel"
    dataset: Dataset

    def embed(self, rows: np.ndarray) -> np.ndarray:
        """Give the embedding at some ascending rows."""
        return self.model._project_rows(self.dataset, rows)[0]

    @computing()
    def encode(self, rows: np.ndarray) -> np.ndarray:
        """Give rows by modalities by joint columns: what each modality says of a cell, or NaN if it is absent."""
        parts = []
        for some in np.array_split(rows, -(-len(rows) // CHUNK_SIZE)):
            cells = self.dataset.read(some)
            encodings = self.model._encode(cells, drift_of(self.dataset, some)) * self.model._joint.weights
            measured = np.column_stack([counts.measured for counts in cells.counts.values()])
            parts.append(np.where(measured[:, :, None], encodings.numpy(force=True), np.float32(np.nan)))
        return np.concatenate(parts)

    def examples(self, rows: np.ndarray, codes: np.ndarray, n_labels: int) -> Examples:
        """Draw a classifier's examples from labelled rows."""
        drawn = example_rows(codes)
        return Examples(self.encode(rows[drawn]), codes[drawn].astype(np.int32), np.bincount(codes, minlength=n_labels))

    def atlas(self, rows: np.ndarray, embedding: np.ndarray, n_groups: int) -> Atlas:
        """Average the counts of the cells at some rows, which form about so many groups."""
        features = {name: pca.normalizer.features.numpy(force=True) for name, pca in self.model._joint.pcas.items()}
        return Atlas.fit(self.dataset.read(rows), embedding, features, n_groups)


@computing()
def summarize(model: "MultiomeModel") -> Reference:
    """Give what a model needs of its training data to judge a query: the atlas, and examples of each cluster."""
    source, n_cells = Source(model, model.dataset), model.dataset.n_cells
    rows = np.sort(np.random.default_rng(0).permutation(n_cells)[: limits.REFERENCE_CELLS])
    embedding, clusters, n_clusters = model._project_rows(model.dataset, rows)
    return Reference(
        atlas=source.atlas(rows, embedding, n_clusters), clusters=source.examples(rows, clusters, n_clusters)
    )


class Annotation(NamedTuple):
    """A label, the confidence in it and the novelty of each of the user's cells."""

    labels: pd.Categorical
    confidence: np.ndarray
    novelty: np.ndarray


class Query:
    """Some cells as a model sees them. Each step is worked out when it is first needed, and once."""

    def __init__(self, model: "MultiomeModel", dataset: Dataset) -> None:
        self.model, self.dataset, self.widths = model, dataset, model._joint.widths
        self.is_own = model._is_training_data(dataset)

    @cached_property
    def survey(self) -> Survey:
        """The cells with their drift divided out. A model saved by 0.1 has no atlas, and takes them as they are."""
        atlas = None if self.is_own else self.model._summary().atlas
        return Survey.plain(self.dataset) if atlas is None else self._compared(atlas)

    @cached_property
    def measured(self) -> np.ndarray:
        """Cells by modalities: whether each has it."""
        return np.column_stack([modality.panel >= 0 for modality in self.dataset.modalities.values()])

    @cached_property
    def is_foreign(self) -> bool:
        """Whether the cells have drifted from the reference, or lack features of a modality that they have."""
        lacking = any(0 < share < COMPLETE for share in self.dataset.coverage.values())
        return lacking or isinstance(self.survey.dataset, AdaptedDataset)

    @cached_property
    def points(self) -> np.ndarray:
        """Cells by joint columns, from the encoders of the modalities that each has."""
        source, order = Source(self.model, self.survey.dataset), self.dataset.storage_order
        points = np.empty((len(order), sum(self.widths)), np.float32)
        for rows in np.array_split(order, -(-len(order) // CHUNK_SIZE)):
            points[rows] = combined(source.encode(rows), self.widths)
        return points

    @property
    def drift(self) -> dict[str, float]:
        """For each modality, the cells' mean standard deviation of log gain; zero if they are taken as they are."""
        drifts = drift_of(self.survey.dataset, np.arange(self.dataset.n_cells))
        return {name: float(drift.mean()) for name, drift in drifts.items()}

    def project(self, chunk_size: int | None) -> Projection:
        """Embed and cluster the cells as the reference's study would have measured them."""
        found = self.model._project(self.survey.dataset, chunk_size)
        if not self.is_own:
            found = replace(
                found, confidence=self._confidence(found.clusters, found.confidence, self.model._summary().clusters)
            )
        return replace(found, dataset=self.dataset, query=self)

    def _confidence(self, codes: np.ndarray, stated: np.ndarray, examples: Examples | None) -> np.ndarray:
        """Give the probability that a cluster or vote is right, which is ``stated`` for whole cells of known types."""
        doubtful = ~self.measured.all(1) | self.is_foreign
        if examples is not None and not self.is_own and doubtful.any():
            found = np.take_along_axis(self._probabilities(examples)[1], codes[:, None].astype(np.int64), axis=1)
            stated = np.where(doubtful, found[:, 0], stated)
        return (stated * (1 - self.survey.novelty)).astype(np.float32)

    def facet(self, voters: Voters, embedding: np.ndarray, n_neighbors: int | None = None) -> Annotation:
        """Hold the vote on a facet in its subspace."""
        codes, share = voters.vote(embedding, n_neighbors or N_NEIGHBORS)
        return self._annotation(voters, codes, self._confidence(codes, share, voters.examples), self.survey.novelty)

    def label(self, voters: Voters, n_neighbors: int | None = None, max_novelty: float = MAX_NOVELTY) -> Annotation:
        """Transfer an annotation, by the classifier or by a vote of ``n_neighbors``."""
        novelty = (self.survey if voters.atlas is None else self._compared(voters.atlas)).novelty
        if n_neighbors is None and voters.examples is not None:
            best, probabilities = self._probabilities(voters.examples)
            codes, right = best, probabilities[np.arange(len(best)), best]
        else:
            codes, right = voters.vote(self.model.project(self.dataset).embedding, n_neighbors or N_NEIGHBORS)
        found = self._annotation(voters, np.where(novelty > max_novelty, -1, codes), right * (1 - novelty), novelty)
        if voters.atlas is None and self.model._summary().atlas is None:
            return found._replace(novelty=np.full_like(found.novelty, np.nan))
        return found

    def beside(self, voters: Voters) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Give the user's cells, and the ``points`` and ``codes`` of some of the reference's, in one small space."""
        if voters.examples is None:
            own, known, codes = self.model.project(self.dataset).embedding, voters.points, voters.codes
        else:
            known = voters.examples.seen_through(np.asarray(self.measured.any(0)), self.widths)
            own, codes = self.points, voters.examples.codes
        rows = stratified_rows([codes.astype(np.int64)], N_SHOWN, seed=0)
        center = known[rows].mean(0)
        known = known[rows] - center
        axes = np.linalg.eigh(known.T @ known)[1][:, ::-1][:, :N_SHOWN_DIMENSIONS].copy()
        sample = {"points": known @ axes, "codes": codes[rows], "labels": np.array(voters.categories, dtype=object)}
        return self.dataset.to_user_order((own - center) @ axes), sample

    @computing()
    def _compared(self, atlas: Atlas) -> Survey:
        return Survey.of(self.dataset, atlas, self.model.modality_weights)

    @computing()
    def _probabilities(self, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        """Give each cell's likeliest label, and the probability of each (cells by labels) if its type is known."""
        probabilities = np.empty((self.dataset.n_cells, len(examples.sizes)), np.float32)
        patterns = self.measured @ 2 ** np.arange(len(self.widths))
        for pattern in np.unique(patterns):
            rows = np.flatnonzero(patterns == pattern)
            usable = self.measured[rows[0]]
            probabilities[rows] = examples.probabilities(self.points[rows], self.widths, usable, self.is_foreign)
        if self.survey.points is None:
            return probabilities.argmax(1), probabilities
        posterior = refined(probabilities, self.survey.points)
        return posterior.argmax(1), calibrated(probabilities, posterior)

    def _annotation(self, voters: Voters, codes: np.ndarray, confidence: np.ndarray, novelty: np.ndarray) -> Annotation:
        arrange = self.dataset.to_user_order
        labels = pd.Categorical.from_codes(arrange(codes, fill=-1), pd.Index(voters.categories, dtype=object))
        return Annotation(labels, arrange(confidence.astype(np.float32)), arrange(novelty, fill=np.nan))

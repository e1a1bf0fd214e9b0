"""The challenger: a small model that is fitted on earlier labeled rows, and predicts later ones.

It adds three corrections to the served model's scores, each by Newton steps on the task's ``Objective``: an
intercept, a sparse ridge regression, and boosted randomized trees. Every coefficient and leaf is shrunk by
its own z-score, so that it finds a large change in a few hundred rows and loses little if there is none.
Fits are seeded and single-threaded, and no fitted model outlives the call.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from streamdrift.arrays import AnyArray, FloatArray, IntArray
from streamdrift.retraining.objectives import Objective


@dataclass(frozen=True)
class ChallengerTuning:
    # These bound the time of one fit.
    max_training_rows: int = 4096
    max_linear_terms: int = 48
    max_split_candidates: int = 24
    newton_steps: int = 4
    # Terms are clipped to this many standard deviations of the training rows, which limits extrapolation.
    max_term_z_score: float = 4.0
    # The squared z-score that a term or a leaf needs to get any weight. A leaf is selected among many.
    min_term_chi_square: float = 2.0
    min_leaf_chi_square: float = 5.0
    tree_count: int = 12
    max_leaves: int = 24
    min_leaf_rows: int = 20
    learning_rate: float = 0.5


CHALLENGER_TUNING = ChallengerTuning()

_TINY = 1e-12


class ChallengerType(Enum):
    RECALIBRATION = auto()  # adds an intercept to the served scores
    CORRECTION = auto()  # corrects the served scores from the features
    STANDALONE = auto()  # ignores the served scores, as a model that is trained anew does


@dataclass(frozen=True)
class ChallengerRows:
    """Labeled predictions in time order."""

    times: IntArray  # [row] in microseconds
    weights: FloatArray  # [row] positive
    features: AnyArray  # [row, feature] finite float32
    scores: FloatArray  # [row, output] of the served model; see ``Objective.convert_to_scores``
    targets: FloatArray  # [row, output]

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: AnyArray | slice) -> ChallengerRows:
        return ChallengerRows(*(column[rows] for column in vars(self).values()))

    def resample(self, max_row_count: int) -> ChallengerRows:
        """Return at most ``max_row_count`` rows, by systematic sampling in proportion to the weights."""
        if len(self) <= max_row_count:
            return self
        step = self.weights.sum() / max_row_count
        draw_counts = np.diff(np.floor(np.cumsum(self.weights) / step + 0.5), prepend=0)
        return replace(self, weights=np.maximum(self.weights, step))[draw_counts > 0]


def predict_with_challenger(
    challenger_type: ChallengerType, objective: Objective, training: ChallengerRows, test: ChallengerRows
) -> FloatArray:
    """Fit a challenger on ``training``, and return its scores [row, output] for ``test``."""
    training = training.resample(CHALLENGER_TUNING.max_training_rows)
    scores = np.vstack([training.scores, test.scores])
    features = np.vstack([training.features, test.features])
    if challenger_type is ChallengerType.STANDALONE:
        scores[:] = np.average(training.scores, axis=0, weights=training.weights)
    fit = _Fit(objective, training.targets, (training.weights / training.weights.mean())[:, None], scores)
    served_terms = fit.standardize_terms(scores)
    fit.add_linear_terms(served_terms[:, :0])
    if challenger_type is not ChallengerType.RECALIBRATION:
        terms = np.hstack([served_terms, fit.standardize_terms(features)])
        if terms.shape[1]:
            fit.add_linear_terms(terms)
            fit.add_trees(terms)
    return scores[len(training) :]


@dataclass(frozen=True)
class _Fit:
    """Updates ``scores`` in place. They and all terms have the training rows first, then the test rows."""

    objective: Objective
    targets: FloatArray  # [training row, output]
    weights: FloatArray  # [training row, 1]
    scores: FloatArray  # [row, output]

    def standardize_terms(self, values: AnyArray) -> AnyArray:
        """Return float32 [row, term]: the z-scores of the columns that vary in the training rows."""
        training_values = values[: len(self.targets)]
        is_varying = np.ptp(training_values, axis=0) > 0
        training_values = training_values[:, is_varying]
        terms = (values[:, is_varying] - training_values.mean(axis=0)) / (training_values.std(axis=0) + _TINY)
        limit = CHALLENGER_TUNING.max_term_z_score
        return terms.clip(-limit, limit).astype(np.float32)

    def add_linear_terms(self, terms: AnyArray) -> None:
        """Fit an intercept and ``terms`` [row, term], each with a penalty from its z-score."""
        tuning = CHALLENGER_TUNING
        row_count = len(self.targets)
        gradients, hessians = self._compute_gradients()
        squares = terms[:row_count] ** 2
        # These are [term, output].
        chi_squares = (terms[:row_count].T @ gradients) ** 2 / (squares.T @ gradients**2 + _TINY)
        penalties = squares.T @ hessians / np.maximum(chi_squares - tuning.min_term_chi_square, 0.1)
        selected = np.argsort(-chi_squares.max(axis=1), kind="stable")[: tuning.max_linear_terms]
        design = np.column_stack([np.ones(len(terms)), terms[:, selected]])
        penalties = np.vstack([np.zeros(gradients.shape[1]), penalties[selected]]) + 1e-6
        coefficients = np.zeros(penalties.shape)
        training_design = design[:row_count]
        for _ in range(tuning.newton_steps):
            gradients, hessians = self._compute_gradients()
            steps = training_design.T @ gradients - penalties * coefficients
            for output, output_hessians in enumerate(hessians.T):
                gram = (training_design.T * output_hessians) @ training_design + np.diag(penalties[:, output])
                steps[:, output] = np.linalg.solve(gram, steps[:, output])
            changes = design @ steps
            damping = np.maximum(np.abs(changes[:row_count]).mean(axis=0) / self.objective.max_step, 1)
            coefficients += steps / damping
            self.scores[:] += changes / damping

    def add_trees(self, terms: AnyArray) -> None:
        """Boost extremely randomized trees, each shared by all outputs."""
        from sklearn import config_context  # importing takes about a second
        from sklearn.tree import ExtraTreeRegressor

        tuning = CHALLENGER_TUNING
        row_count = len(self.targets)
        terms = np.ascontiguousarray(terms)
        tree = ExtraTreeRegressor(
            min_samples_leaf=tuning.min_leaf_rows,
            max_features=min(tuning.max_split_candidates, terms.shape[1]),
            max_leaf_nodes=tuning.max_leaves,
            random_state=np.random.RandomState(0),
        )
        for _ in range(tuning.tree_count):
            gradients, hessians = self._compute_gradients()
            with config_context(skip_parameter_validation=True):
                tree.fit(terms[:row_count], gradients / (gradients.std() + _TINY), check_input=False)
            leaves = tree.tree_.apply(terms)
            gradient_sums, square_sums, hessian_sums = (
                np.column_stack([np.bincount(leaves[:row_count], column) for column in values.T])
                for values in (gradients, gradients**2, hessians)
            )
            shrinkage = np.maximum(
                1 - tuning.min_leaf_chi_square * square_sums / (gradient_sums**2 + _TINY), 0
            )
            max_step = self.objective.max_step
            steps = (shrinkage * gradient_sums / (hessian_sums + _TINY)).clip(-max_step, max_step)
            self.scores[:] += tuning.learning_rate * steps[leaves]

    def _compute_gradients(self) -> tuple[FloatArray, FloatArray]:
        gradients, hessians = self.objective.compute_gradients(self.scores[: len(self.targets)], self.targets)
        return gradients * self.weights, hessians * self.weights

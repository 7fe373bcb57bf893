"""Compare several configurations that were scored on the same subjects, allowing for the selection of the best.

Subjects are paired over the out-of-fold predictions. Each subject also trained the other folds' models, which the pairs
cannot show, so the variance is inflated (Nadeau and Bengio 2003). Two subjects meet twice, each once in training, so
the variance is at most doubled. The score of a model that has learnt nothing is all training noise, and gets the whole
inflation. A model that is well above chance gets a fraction of it, and a larger fraction in a difference of two scores,
where the subjects' own noise cancels. Families of comparisons use the maximum statistic in a Gaussian multiplier
bootstrap.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri, stdtr, stdtrit

BOOTSTRAP_DRAW_COUNT = 4000
CONFIDENCE_LEVEL = 0.95
PRIOR_ITERATION_COUNT = 200  # of the expectation-maximisation in `shrink_scores`

# From SATURATION_LEAD standard errors above chance, a score and a difference get these fractions of the inflation.
SATURATION_LEAD = 8
SCORE_INFLATION_FRACTION = 0.3
DIFFERENCE_INFLATION_FRACTION = 0.55

Indices = Sequence[int] | np.ndarray  # of configurations


def compute_t_quantile(degrees_of_freedom: float) -> float:
    """Return the multiple of a standard error that gives a two-sided interval at `CONFIDENCE_LEVEL`."""
    return stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2)


class PairedComparison:
    """Intervals and tests for the scores of several configurations on the same cases.

    Parameters
    ----------
    case_scores : ndarray of shape (configuration_count, case_count)
        Each case's contribution to each configuration's score. Higher is better.
    weights : ndarray of shape (case_count,)
        The cases' weights, which sum to one.
    units : array-like of shape (case_count,)
        The sampling unit of each case, such as its subject or family. The cases of one unit vary together.
    test_train_ratio
        Tested cases per training case, which sets the variance inflation. Zero if no case trained the models.
    min_standard_error
        A floor on each standard error: a perfect AUROC on a few subjects has no sampling variance of its own.
    max_difference
        The most by which two scores can differ. Intervals are clipped to it.
    chance_index
        The configuration that only guesses. Without one, every score gets the whole inflation.
    seed
        Seed of the bootstrap.

    Attributes
    ----------
    scores : ndarray of shape (configuration_count,)
        The weighted means of `case_scores`.
    """

    def __init__(
        self,
        case_scores: np.ndarray,
        weights: np.ndarray,
        units: ArrayLike,
        *,
        test_train_ratio: float,
        min_standard_error: float = 0.0,
        max_difference: float = np.inf,
        chance_index: int | None = None,
        seed: int = 0,
    ) -> None:
        self.scores = case_scores @ weights
        self._max_difference = max_difference

        unit_names, unit_indices = np.unique(units, return_inverse=True)
        influence = np.stack([np.bincount(unit_indices, weights * (row - row @ weights)) for row in case_scores])
        self._degrees_of_freedom = max(len(unit_names) - 1, 1)
        sampling_covariance = influence @ influence.T * len(unit_names) / self._degrees_of_freedom
        self._min_standard_error = max(min_standard_error, 1e-5 * float(sampling_covariance.max()) ** 0.5, 1e-15)

        inflation = min(test_train_ratio, 1)
        saturation = self._compute_saturation(sampling_covariance, chance_index)
        score_scale = np.sqrt(1 + inflation * (1 - saturation * (1 - SCORE_INFLATION_FRACTION)))
        difference_scale = np.sqrt(1 + inflation * (1 - saturation * (1 - DIFFERENCE_INFLATION_FRACTION)))
        standard_errors = np.sqrt(sampling_covariance.diagonal()) * score_scale
        self._standard_errors = standard_errors.clip(min=self._min_standard_error)

        # The covariance and the noise are on the scale of differences.
        self._covariance = sampling_covariance * np.outer(difference_scale, difference_scale)
        self._noise = _draw_gaussian_noise(self._covariance, seed)
        self._score_noise_ratio = score_scale / difference_scale

    def compute_half_width(self, indices: int | Indices) -> np.ndarray:
        """Compute half the width of each score's own 95 % interval, for the configurations at `indices`."""
        return compute_t_quantile(self._degrees_of_freedom) * self._standard_errors[indices]

    def compare_separately(self, indices: Indices, references: int | Indices) -> pd.DataFrame:
        """Compare each configuration with its reference, with no correction for multiple comparisons.

        Parameters
        ----------
        indices
            The configurations to compare.
        references
            One reference for all of them, or one for each.

        Returns
        -------
        DataFrame
            Indexed by `indices`, with the columns `gain` (the score less the reference's), `ci_low`, `ci_high` and `p`.
        """
        gains, standard_errors = self._compute_gains(indices, references)
        half_widths = compute_t_quantile(self._degrees_of_freedom) * standard_errors
        p_values = 2 * stdtr(self._degrees_of_freedom, -gains.abs() / standard_errors)
        return self._tabulate_intervals(gains, half_widths, half_widths).assign(p=p_values)

    def compare_simultaneously(self, indices: Indices, references: int | Indices) -> pd.DataFrame:
        """Compare each configuration with its reference, with intervals and p-values that hold for all pairs at once.

        Parameters
        ----------
        indices
            The configurations to compare.
        references
            One reference for all of them, or one for each.

        Returns
        -------
        DataFrame
            Indexed by `indices`, with the columns `gain` (the score less the reference's), `ci_low`, `ci_high` and `p`.
        """
        gains, standard_errors = self._compute_gains(indices, references)
        null_maxima = np.abs(self._compute_null_statistics(indices, references)).max(axis=0, initial=0)
        half_widths = self._compute_critical_value(null_maxima, (1 + CONFIDENCE_LEVEL) / 2) * standard_errors
        p_values = self._compute_p_values(null_maxima, gains.abs() / standard_errors)
        return self._tabulate_intervals(gains, half_widths, half_widths).assign(p=p_values)

    def compare_with_best(self, indices: Indices, best_index: int) -> pd.DataFrame:
        """Compare each configuration with the best, by one-sided bounds that hold for all configurations at once.

        Parameters
        ----------
        indices
            The configurations to compare.
        best_index
            The one among them that was selected as the best.

        Returns
        -------
        DataFrame
            Indexed by `indices`, with the columns `gain`, `ci_low`, `ci_high` and `p`. `ci_low` bounds how far short a
            configuration may fall. `ci_high` and `p` test whether it is worse, and also allow for the best having
            been selected from `indices`.
        """
        gains, standard_errors = self._compute_gains(indices, best_index)
        maxima_against_best = self._compute_null_statistics(indices, best_index).max(axis=0)
        maxima_of_all_pairs = self._compute_pairwise_maxima(indices)

        interval_errors = np.where(gains.index == best_index, 0, standard_errors)
        lower_widths = self._compute_critical_value(maxima_against_best, CONFIDENCE_LEVEL) * interval_errors
        upper_widths = self._compute_critical_value(maxima_of_all_pairs, CONFIDENCE_LEVEL) * interval_errors
        p_values = self._compute_p_values(maxima_of_all_pairs, -gains / standard_errors)
        return self._tabulate_intervals(gains, lower_widths, upper_widths).assign(p=p_values)

    def compute_detectable_gains(self, indices: Indices, reference: int, power: float) -> pd.Series:
        """Compute, for each of `indices`, the true gain that `compare_simultaneously` shows with chance `power`."""
        null_maxima = np.abs(self._compute_null_statistics(indices, reference)).max(axis=0)
        critical_value = self._compute_critical_value(null_maxima, (1 + CONFIDENCE_LEVEL) / 2)
        return self._compute_detectable_differences(indices, reference, critical_value, power)

    def compute_detectable_shortfalls(self, indices: Indices, best_index: int, power: float) -> pd.Series:
        """Compute, for each of `indices`, the true shortfall that `compare_with_best` shows with chance `power`."""
        critical_value = self._compute_critical_value(self._compute_pairwise_maxima(indices), CONFIDENCE_LEVEL)
        return self._compute_detectable_differences(indices, best_index, critical_value, power)

    def estimate_unbiased_best_score(self, indices: Indices) -> float:
        """Estimate what the best-scoring of the configurations at `indices` will score on new subjects.

        The scores plus noise, and the scores minus the same noise, are independent. The former select a configuration
        and the latter evaluate it. No configuration gets more noise than the best one has, because only the best one's
        own noise can have raised its score.
        """
        scores = self.scores[indices][:, None]
        noise = self._get_score_noise(indices)
        standard_errors = noise.std(axis=1, keepdims=True).clip(min=1e-30)
        noise = np.hstack([noise, -noise]) * np.minimum(1, standard_errors[scores.argmax()] / standard_errors)
        selected = (scores + noise).argmax(axis=0)
        return float(np.take_along_axis(scores - noise, selected[None], axis=0).mean())

    def shrink_scores(self, indices: Indices) -> np.ndarray:
        """Compute the posterior mean of each score at `indices`, under a prior fitted to them all.

        The prior is the nonparametric maximum likelihood estimate (Kiefer and Wolfowitz 1956). The highest of many
        similar scores is shrunk towards them, and a score that lies well apart is unchanged.
        """
        scores = self.scores[indices]
        noise = self._get_score_noise(indices)
        standard_errors = (noise - noise.mean(axis=0)).std(axis=1, keepdims=True).clip(min=1e-15)
        likelihoods = np.exp(-0.5 * ((scores[:, None] - scores) / standard_errors) ** 2)
        posterior = np.ones_like(likelihoods)
        for _ in range(PRIOR_ITERATION_COUNT):
            posterior = likelihoods * posterior.mean(axis=0)
            posterior /= posterior.sum(axis=1, keepdims=True)
        return posterior @ scores

    def _compute_saturation(self, covariance: np.ndarray, chance_index: int | None) -> np.ndarray:
        """Measure each score's lead over chance, from 0 for none to 1 for `SATURATION_LEAD` standard errors.

        The value is quadratic in the lead, and is 0 for every score if `chance_index` is None.
        """
        if chance_index is None:
            return np.zeros(len(self.scores))
        variances = covariance.diagonal() + covariance[chance_index, chance_index] - 2 * covariance[chance_index]
        leads = (self.scores - self.scores[chance_index]) / np.sqrt(variances.clip(min=self._min_standard_error**2))
        return (leads / SATURATION_LEAD).clip(0, 1) ** 2

    def _get_score_noise(self, indices: Indices) -> np.ndarray:
        """Return the bootstrap's noise on the scale of single scores, with shape (len(indices), draw_count)."""
        return self._noise[indices] * self._score_noise_ratio[indices][:, None]

    def _compute_gains(self, indices: int | Indices, references: int | Indices) -> tuple[pd.Series, np.ndarray]:
        """Return each score less its reference's, and the standard errors of those differences."""
        first, second = np.array(np.broadcast_arrays(indices, references), int)
        covariance = self._covariance
        variances = covariance[first, first] + covariance[second, second] - 2 * covariance[first, second]
        gains = pd.Series(self.scores[first] - self.scores[second], first, name="gain")
        return gains, np.sqrt(np.maximum(variances, self._min_standard_error**2))

    def _compute_null_statistics(self, indices: int | Indices, references: int | Indices) -> np.ndarray:
        """Return the standardised differences under the null hypothesis, with shape (pair_count, draw_count)."""
        noise = self._noise[np.asarray(indices, int)] - self._noise[np.asarray(references, int)]
        _, standard_errors = self._compute_gains(indices, references)
        return noise / standard_errors[:, None]

    def _compute_pairwise_maxima(self, indices: Indices) -> np.ndarray:
        """Return each draw's greatest null statistic over all ordered pairs of `indices`."""
        return np.max([self._compute_null_statistics(index, indices).max(axis=0) for index in indices], axis=0)

    def _compute_detectable_differences(
        self, indices: Indices, reference: int, critical_value: float, power: float
    ) -> pd.Series:
        """Return the true differences from `reference` whose statistic exceeds `critical_value` with chance `power`."""
        gains, standard_errors = self._compute_gains(indices, reference)
        return pd.Series((critical_value + stdtrit(self._degrees_of_freedom, power)) * standard_errors, gains.index)

    def _compute_critical_value(self, null_maxima: np.ndarray, min_quantile: float) -> float:
        """Return the bootstrap's critical value, or the normal `min_quantile` if greater, on Student's scale.

        The bootstrap is Gaussian, but each standard error is itself estimated.
        """
        normal_value = max(np.quantile(null_maxima, CONFIDENCE_LEVEL), ndtri(min_quantile))
        return stdtrit(self._degrees_of_freedom, ndtr(normal_value))

    def _compute_p_values(self, null_maxima: np.ndarray, t_statistics: pd.Series) -> np.ndarray:
        """Return family-wise p-values, none of which is below the statistic's own one-sided p-value."""
        normal_values = -ndtri(stdtr(self._degrees_of_freedom, -t_statistics.to_numpy()))
        extreme_counts = (null_maxima >= normal_values[:, None]).sum(axis=1)
        return np.maximum((1 + extreme_counts) / (1 + BOOTSTRAP_DRAW_COUNT), ndtr(-normal_values))

    def _tabulate_intervals(self, gains: pd.Series, lower_widths: np.ndarray, upper_widths: np.ndarray) -> pd.DataFrame:
        """Tabulate the gains with their intervals, clipped to the possible range."""
        return gains.to_frame().assign(
            ci_low=(gains - lower_widths).clip(lower=-self._max_difference),
            ci_high=(gains + upper_widths).clip(upper=self._max_difference),
        )


def _draw_gaussian_noise(covariance: np.ndarray, seed: int) -> np.ndarray:
    """Draw zero-mean noise with the given covariance, with shape (len(covariance), draw_count)."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    # The symmetric root does not depend on the eigenvectors' signs, which a rounding error can flip.
    root = (eigenvectors * np.sqrt(eigenvalues.clip(min=0))) @ eigenvectors.T
    return root @ np.random.default_rng(seed).normal(size=(len(covariance), BOOTSTRAP_DRAW_COUNT))

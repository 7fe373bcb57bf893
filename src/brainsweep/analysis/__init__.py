"""Decide what a study's results show: DataFrames, arrays and plain dataclasses in and out.

Nothing here reads or writes a file, draws a figure, or writes a sentence of the report. `inputs` defines what comes in,
and `study.analyse_study` runs the analysis. A *configuration* is a method, a preprocessing level and a probe.

Each table under results/report/ is built by the function that bears its name:

===================  ===============================================
Table                Function
===================  ===============================================
baselines.tsv        `baselines.build_baselines_table`
best_baselines.tsv   `baselines.build_best_baselines_table`
characteristics.tsv  `participants.build_characteristics_table`
classes.tsv          `classes.build_classes_table`
columns.tsv          `confounds.build_columns_table`
comparisons.tsv      `comparisons.build_comparisons_table`
confounds.tsv        `confounds.build_confounds_table`
confusion.tsv        `classes.build_confusion_table`
corpus.tsv           `training_runs.build_corpus_table`
cost.tsv             `cost.build_cost_table`
curves.tsv           `training_runs.build_curves_table`
encoding.tsv         `cost.build_encoding_table`
external.tsv         `verdicts.build_external_table`
gaps.tsv             `gaps.build_gaps_table`
groups.tsv           `assessment.build_groups_table`
learning_curve.tsv   `sample_size.build_learning_curve_table`
level_gains.tsv      `baselines.build_level_gains_table`
maps.tsv             `maps.build_maps_table`
metrics.tsv          `metrics.build_metrics_table`
overlap.tsv          `training_runs.build_overlap_table`
participants.tsv     `participants.build_participants_table`
peaks.tsv            `maps.build_peaks_table`
permutations.tsv     `resampling.build_permutations_table`
power.tsv            `sample_size.build_power_table`
predictions.tsv      `prediction_table.build_predictions_table`
pretraining.tsv      `training_runs.build_pretraining_table`
qc.tsv               `quality.build_qc_table`
ranking.tsv          `recommendation.build_ranking_table`
recommendations.tsv  `recommendation.build_recommendations_table`
regions.tsv          `maps.build_regions_table`
robustness.tsv       `robustness.build_robustness_table`
scores.tsv           `metrics.build_scores_table`
sensitivity.tsv      `utility.build_sensitivity_table`
subjects.tsv         `participants.build_subjects_table`
summary.tsv          `metrics.build_summary_table`
target_ranges.tsv    `target_ranges.build_target_ranges_table`
training.tsv         `training_runs.build_training_table`
transfer.tsv         `transfer.build_transfer_table`
utility.tsv          `utility.build_utility_table`
===================  ===============================================
"""

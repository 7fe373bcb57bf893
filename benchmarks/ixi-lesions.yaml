# Planted lesions, at sizes that suit a CPU. `python -m benchmarks.lesions` writes the table.
cohorts:
  planted: {table: planted/scans.tsv}
tasks:
  lesion:
    cohort: planted
    target: lesion
    kind: segmentation
    decoder: {crop: 48, channels: 48, learning_rate: 1e-3}
levels: [P2]
methods:
  scratch: &small {patch: 8, width: 144, depth: 2, heads: 4}
  mae: {<<: *small, head_width: 96, head_depth: 1, head_heads: 4, epochs: 20, batch_size: 8, learning_rate: 2e-3}
preprocessing: {size: 96, spacing: 2}

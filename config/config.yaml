# The demo: synthetic heads with a planted age effect, group difference and lesions, at sizes that suit two CPU cores.
# Its scores show that the pipeline works. They say nothing about real brains.
cohorts:
  synthetic: {synthetic: 21}
  synthetic-external: {synthetic: 4}
  synthetic-corpus: {synthetic: 6}
  synthetic-lesions: {synthetic: 15, lesions: true}
tasks:
  age: {cohort: synthetic, target: age, kind: regression, unit: years, external: [synthetic-external]}
  group: {cohort: synthetic, target: group, kind: classification, positive: patient, confounds: [age]}
  lesion:
    cohort: synthetic-lesions
    target: lesion
    kind: segmentation
    decoder: {crop: 48, channels: 32, epochs: 30, learning_rate: 5e-3, overlap: 0}
levels: [P2, P7]
methods:
  mvr: {components: 2}
  mae: &tiny
    corpus: [synthetic-corpus]
    patch: 8
    width: 48
    depth: 2
    heads: 2
    head_width: 48
    head_depth: 1
    head_heads: 2
    epochs: 20
    batch_size: 4
    learning_rate: 2e-3
    untrained: false
  jepa: {<<: *tiny, tasks: [age, group]}
  scratch: {patch: 8, width: 48, depth: 2, heads: 2, tasks: [lesion]}
probes: [linear, knn, adamw, fewshot]
folds: 3
robustness: {scans: 2}
encoder: {model: facebook/dinov2-small, image_size: 112}
preprocessing: {size: 64, spacing: 3.0}

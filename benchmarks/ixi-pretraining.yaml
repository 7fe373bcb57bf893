# MAE and JEPA at a size that two cores can train, on each fold's subjects and `guys`.
cohorts:
  ixi: {table: ixi/scans.tsv}
  guys: {table: sites/guys.tsv}
tasks:
  age: {cohort: ixi, target: age, kind: regression}
  sex: {cohort: ixi, target: sex, kind: classification, positive: F}
levels: [P7]
methods:
  mae: &small
    corpus: [guys]
    with_folds: true
    augment: true
    mask_blocks: 32
    patch: 8
    width: 96
    depth: 4
    heads: 3
    head_width: 64
    head_depth: 2
    head_heads: 2
    epochs: 50
    batch_size: 8
    learning_rate: 1e-3
    warm_up: 0.1
  jepa: {<<: *small, head_depth: 1, momentum: 0.99999}
  scratch: {patch: 8, width: 48, depth: 2, heads: 2, training: {epochs: 15}}
robustness: {scans: 0}
preprocessing: {size: 64, spacing: 3.0}

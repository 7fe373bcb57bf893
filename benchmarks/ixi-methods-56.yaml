# After ixi-methods.yaml: the methods that train an encoder, or through one.
cohorts:
  ixi: {table: ixi/scans.tsv}
tasks:
  age: {cohort: ixi, target: age, kind: regression}
  sex: {cohort: ixi, target: sex, kind: classification, positive: F}
levels: [P7]
methods:
  projection: {components: 1, training: &brief {epochs: 7, warm_up: 5}}
  mvr-1: {kind: mvr, components: 1}
  mvr-lora: {kind: mvr, components: 1, lora: {rank: 8}, training: *brief}
  anymc3d-lora: {kind: anymc3d, slices: 3, views: axial, lora: {rank: 8}, training: *brief}
encoder: {model: facebook/dinov2-small, image_size: 56}

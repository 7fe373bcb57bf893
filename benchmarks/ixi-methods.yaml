# The lighter methods. The table has subject, image, age and sex.
# ixi-methods-112.yaml and ixi-methods-56.yaml add the heavier ones, and ixi-mvr.yaml has MVR in full.
cohorts:
  ixi: {table: ixi/scans.tsv}
tasks:
  age: {cohort: ixi, target: age, kind: regression}
  sex: {cohort: ixi, target: sex, kind: classification, positive: F}
levels: [P7]
methods:
  tokens: {}
  tissue: {}
  ensemble: {methods: [tokens, tissue], invariant: false}
  voxels: {}
  covariates: {columns: [age, sex]} # each task gets the other one
  mean: {}
encoder: {model: facebook/dinov2-small, image_size: 224}

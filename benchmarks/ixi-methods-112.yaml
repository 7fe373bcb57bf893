# After ixi-methods.yaml: the methods that would take hours of a CPU at 224 pixels.
cohorts:
  ixi: {table: ixi/scans.tsv}
tasks:
  age: {cohort: ixi, target: age, kind: regression}
  sex: {cohort: ixi, target: sex, kind: classification, positive: F}
levels: [P7]
methods:
  mvr: {components: 4}
  slices: {components: 4}
  eigenslices: {components: 4}
  raptor: {slices: 8}
  anymc3d: {slices: 8}
encoder: {model: facebook/dinov2-small, image_size: 112}

# MVR at the paper's settings, with an open encoder. The table has subject, image, age and sex.
cohorts:
  ixi: {table: ixi/scans.tsv}
tasks:
  age: {cohort: ixi, target: age, kind: regression}
  sex: {cohort: ixi, target: sex, kind: classification, positive: F}
levels: [P7]
methods: {mvr: {}}
encoder: {model: facebook/dinov2-small, image_size: 224}

# MVR fitted in each fold, beside MVR fitted once on another scanner's scans.
cohorts:
  ixi: {table: ixi/scans.tsv}
  guys: {table: sites/guys.tsv}
tasks:
  age: {cohort: ixi, target: age, kind: regression}
  sex: {cohort: ixi, target: sex, kind: classification, positive: F}
levels: [P7]
methods:
  mvr: {components: 4}
  mvr-corpus: {kind: mvr, components: 4, corpus: [guys]}
encoder: {model: facebook/dinov2-small, image_size: 112}
robustness: {scans: 0}

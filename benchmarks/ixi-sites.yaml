# The default recipe on one scanner, tested on three others. Each table has subject, image, age and sex.
cohorts:
  ixi: {table: ixi/scans.tsv}
  guys: {table: sites/guys.tsv}
  mit: {table: sites/mit.tsv}
  ds004302: {table: ds004302/scans.tsv, recode: {sex: {male: M, female: F}}}
tasks:
  age: {cohort: ixi, target: age, kind: regression, unit: years, external: [guys, mit, ds004302]}
  sex: {cohort: ixi, target: sex, kind: classification, external: [guys, mit, ds004302]}
levels: [P7]
methods: {ensemble: {}}

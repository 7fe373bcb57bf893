# The study of "How Much MRI Preprocessing Is Enough? A Cost–Utility Study for Brain MRI Foundation Models"
# (arXiv 2606.08164), at its settings, which are the defaults. Its data need agreements, so write these tables yourself.
# docs/encoders.md covers the weights and `build`.
cohorts:
  fomo: {table: data/fomo300k.tsv} # subject, session, run, modality, image, source
  pdgm: {table: data/ucsf-pdgm.tsv, stratify: [idh, grade]} # FLAIR and T1c rows; idh is wildtype or mutant
  oasis: {table: data/oasis-1.tsv} # impaired is yes or no
  # HCP, LONG579, SALD, Calgary, PETfrog and IXI, aged 2–39
  lifespan: {table: data/age.tsv, stratify: [source, age], bin_widths: {age: 5}}
  gli: {table: data/brats-gli.tsv} # FLAIR rows, with a mask
  ped: {table: data/brats-ped.tsv}
tasks:
  idh: {cohort: pdgm, target: idh, kind: classification, positive: mutant, modalities: [FLAIR, T1c]}
  mci: {cohort: oasis, target: impaired, kind: classification, positive: yes}
  age: {cohort: lifespan, target: age, kind: regression, unit: years, visits: all}
  gli: {cohort: gli, target: mask, kind: segmentation, labels: [1, 2, 3, 4]}
  ped: {cohort: ped, target: mask, kind: segmentation, labels: [1, 2, 3, 4]}
levels: [P0, P1, P2, P3, P4, P5, P6, P7] # the paper found P0 and P1 infeasible; here that is measured
methods:
  mae: &mae {kind: mae, corpus: [fomo], corpus_size: 20000, overlap: keep} # the overlap of table A6
  jepa: &jepa {<<: *mae, kind: jepa}
  # Tables 3 and A13: transfer between P2 and P7. `transfer: true` would try every pair, for every task.
  mae-from-P2: &mae-pair {<<: *mae, pretrained_at: P2, levels: [P2, P7], tasks: [mci]}
  mae-from-P7: {<<: *mae-pair, pretrained_at: P7}
  jepa-from-P2: {<<: *mae-pair, kind: jepa}
  jepa-from-P7: {<<: *mae-pair, kind: jepa, pretrained_at: P7}
  # Table A14: the same, with the subjects of the MCI task out of the corpus.
  mae-apart: &apart {<<: *mae, apart_from: [oasis], levels: [P2, P7], tasks: [mci], transfer: true, untrained: false}
  jepa-apart: {<<: *apart, kind: jepa}
  scratch: {}
  # Each at its own level. For segmentation, the last two must return a map, or a cube of tokens.
  medicalnet: {weights: weights/medicalnet.pt, levels: [P2]}
  brainiac: {weights: weights/brainiac.pt, levels: [P7]}
  mri-core: {weights: weights/mri-core.pt, levels: [P2]}
  genbrain: {weights: weights/genbrain.pt, levels: [P7], build: "my_encoders:genbrain", dense: true}
  radfm: {weights: weights/radfm.pt, levels: [P2], build: "my_encoders:radfm", dense: true}
preprocessing: {native_head: otsu} # the BraTS inputs
probes: [knn, adamw, fewshot]
on_failure: exclude
report: {units: [subject, fold, sample, case]}

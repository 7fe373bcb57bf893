# The whole study of "Reduce, Then Encode: Multiscale Volumetric Reduction for 2D Foundation Models in Brain MRI"
# (arXiv 2609.35405), at its settings, which are the defaults. Its data need agreements, so write these tables yourself,
# with subject, image and diagnosis (patient or control). docs/encoders.md covers the weights and `build`.
cohorts:
  adni: {table: data/adni.tsv}
  aibl: {table: data/aibl.tsv}
  oasis: {table: data/oasis-3.tsv}
  abide: {table: data/abide.tsv}
tasks:
  adni: {cohort: adni, target: diagnosis, kind: classification, positive: patient, external: [aibl]} # and table 2
  oasis: {cohort: oasis, target: diagnosis, kind: classification, positive: patient}
  abide: {cohort: abide, target: diagnosis, kind: classification, positive: patient}
levels: [P7]
methods:
  # Table 1
  mvr: {}
  mean: {}
  slices: {}
  eigenslices: {}
  projection-1: {kind: projection, components: 1}
  projection-16: {kind: projection}
  raptor: {}
  anymc3d: {}
  medicalnet: {weights: weights/medicalnet.pt}
  brainiac: &brainiac {kind: brainiac, weights: weights/brainiac.pt}
  brainmvp: &brainmvp {kind: brainmvp, weights: weights/brainmvp.pt, build: "my_encoders:brainmvp"}
  3dino: &3dino {kind: 3dino, weights: weights/3dino.pt, build: "my_encoders:dino"}
  # Table 3
  no-scale-space: {kind: mvr, scales: []}
  no-base: {kind: mvr, encode: details}
  base-only: {kind: mvr, encode: base}
  mean-fusion: {kind: mvr, fusion: mean}
  # Table 4
  components-3: {kind: mvr, components: 3}
  components-5: {kind: mvr, components: 5}
  components-8: {kind: mvr, components: 8}
  components-32: {kind: mvr, components: 32}
  # Table 5
  samples-64: {kind: mvr, samples: 64}
  samples-128: {kind: mvr, samples: 128}
  samples-512: {kind: mvr, samples: 512}
  samples-all: {kind: mvr, samples: null} # keeps about 300 MB a scan in results/work
  # Table 6
  axial: {kind: mvr, views: [axial]}
  coronal: {kind: mvr, views: [coronal]}
  sagittal: {kind: mvr, views: [sagittal]}
  axial-coronal: {kind: mvr, views: [axial, coronal]}
  axial-sagittal: {kind: mvr, views: [axial, sagittal]}
  coronal-sagittal: {kind: mvr, views: [coronal, sagittal]}
  # Table 7
  mvr-lora: {kind: mvr, lora: {rank: 8}}
  anymc3d-lora: {kind: anymc3d, lora: {rank: 8}}
  brainiac-lora: {<<: *brainiac, lora: {rank: 8}}
  brainmvp-lora: {<<: *brainmvp, lora: {rank: 8}}
  3dino-lora: {<<: *3dino, lora: {rank: 8}}
  # Table 8
  nine-scales: {kind: mvr, scales: [1, 1.414, 2, 2.828, 4, 5.657, 8, 11.314, 16]}
  # Table 9
  block-6: {kind: mvr, blocks: [6]}
  block-12: {kind: mvr, blocks: [12]}

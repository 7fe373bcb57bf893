"""The names of the probes.

A probe is a small supervised model that is fitted on a method's fixed features. Each is named here by an import path,
so that validating a study does not import scikit-learn.
"""

# The values of a study's `probes`, each with its class as "module:Class".
PROBES = {
    "linear": "brainsweep.estimators.linear:LinearProbe",
    "knn": "brainsweep.estimators.knn:KnnProbe",
    "adamw": "brainsweep.estimators.adamw:AdamwProbe",
    "fewshot": "brainsweep.estimators.adamw:FewshotProbe",
}

LINEAR_PROBE = "linear"

# These fill the `probe` column of the results where a method trains its own output layers instead of a probe.
HEAD_PROBE = "head"
DECODER_PROBE = "decoder"

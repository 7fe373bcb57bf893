"""The anatomical regions that `brainsweep regions` measures, with FreeSurfer's names and label values.

Planning imports this module to validate column names, so it needs neither torch nor the network's weights.
"""

# These identify the segmentation in cache keys. Raise the version whenever a scan's labels or flags change.
SEGMENTATION_VERSION = 1
WEIGHTS_SHA256 = "e485cac1ffc5bfc55a9cbca848d4fdae4a99a9f06cdec7e5d55e7801b9e44540"

# The Desikan–Killiany parcels. FreeSurfer numbers them from 1001 on the left, and from 2001 on the right.
_CORTICAL_PARCELS = {
    "bankssts": 1,
    "caudalanteriorcingulate": 2,
    "caudalmiddlefrontal": 3,
    "cuneus": 5,
    "entorhinal": 6,
    "fusiform": 7,
    "inferiorparietal": 8,
    "inferiortemporal": 9,
    "isthmuscingulate": 10,
    "lateraloccipital": 11,
    "lateralorbitofrontal": 12,
    "lingual": 13,
    "medialorbitofrontal": 14,
    "middletemporal": 15,
    "parahippocampal": 16,
    "paracentral": 17,
    "parsopercularis": 18,
    "parsorbitalis": 19,
    "parstriangularis": 20,
    "pericalcarine": 21,
    "postcentral": 22,
    "posteriorcingulate": 23,
    "precentral": 24,
    "precuneus": 25,
    "rostralanteriorcingulate": 26,
    "rostralmiddlefrontal": 27,
    "superiorfrontal": 28,
    "superiorparietal": 29,
    "superiortemporal": 30,
    "supramarginal": 31,
    "frontalpole": 32,
    "temporalpole": 33,
    "transversetemporal": 34,
    "insula": 35,
}
CEREBRAL_CORTEX = {
    **{f"ctx-lh-{parcel}": 1000 + number for parcel, number in _CORTICAL_PARCELS.items()},
    **{f"ctx-rh-{parcel}": 2000 + number for parcel, number in _CORTICAL_PARCELS.items()},
}
SUBCORTICAL_GREY_MATTER = {
    "Left-Thalamus": 10,
    "Right-Thalamus": 49,
    "Left-Caudate": 11,
    "Right-Caudate": 50,
    "Left-Putamen": 12,
    "Right-Putamen": 51,
    "Left-Pallidum": 13,
    "Right-Pallidum": 52,
    "Left-Hippocampus": 17,
    "Right-Hippocampus": 53,
    "Left-Amygdala": 18,
    "Right-Amygdala": 54,
    "Left-Accumbens-area": 26,
    "Right-Accumbens-area": 58,
    "Left-VentralDC": 28,
    "Right-VentralDC": 60,
}
CEREBRAL_WHITE_MATTER = {"Left-Cerebral-White-Matter": 2, "Right-Cerebral-White-Matter": 41}
VENTRICLES = {
    "Left-Lateral-Ventricle": 4,
    "Left-Inf-Lat-Vent": 5,
    "Right-Lateral-Ventricle": 43,
    "Right-Inf-Lat-Vent": 44,
    "3rd-Ventricle": 14,
    "4th-Ventricle": 15,
}
CEREBELLAR_WHITE_MATTER = {"Left-Cerebellum-White-Matter": 7, "Right-Cerebellum-White-Matter": 46}
CEREBELLAR_CORTEX = {"Left-Cerebellum-Cortex": 8, "Right-Cerebellum-Cortex": 47}
CORPUS_CALLOSUM = {
    "CC_Posterior": 251,
    "CC_Mid_Posterior": 252,
    "CC_Central": 253,
    "CC_Mid_Anterior": 254,
    "CC_Anterior": 255,
}

# Each region's value in a label map. The order is that of the network's classes, after the background.
REGION_LABELS = {
    **CEREBRAL_CORTEX,
    **SUBCORTICAL_GREY_MATTER,
    **CEREBRAL_WHITE_MATTER,
    **VENTRICLES,
    "CSF": 24,
    "Brain-Stem": 16,
    **CEREBELLAR_WHITE_MATTER,
    **CEREBELLAR_CORTEX,
    **CORPUS_CALLOSUM,
}

_GREY_MATTER = (*CEREBRAL_CORTEX, *SUBCORTICAL_GREY_MATTER, *CEREBELLAR_CORTEX)
_WHITE_MATTER = (*CEREBRAL_WHITE_MATTER, *CORPUS_CALLOSUM, *CEREBELLAR_WHITE_MATTER)

# The regions that each total sums. The names are not FreeSurfer's, whose totals have other definitions.
TOTALS = {
    "Total-Brain": (*_GREY_MATTER, *_WHITE_MATTER, "Brain-Stem"),
    "Total-Grey-Matter": _GREY_MATTER,
    "Total-White-Matter": _WHITE_MATTER,
    "Total-Ventricles": tuple(VENTRICLES),
}

# The volume columns of regions.tsv, in order.
VOLUME_NAMES = (*REGION_LABELS, *TOTALS)

"""Hold the references that the methods text cites, besides those that each method and each step gives for itself."""

from brainsweep.utils.text import mark_citation

SNAKEMAKE = mark_citation("Mölder et al. (2021). Sustainable data analysis with Snakemake. F1000Research 10, 33.")
PYTORCH = mark_citation(
    "Paszke et al. (2019). PyTorch: an imperative style, high-performance deep learning library. NeurIPS."
)
SCIKIT_LEARN = mark_citation(
    "Pedregosa et al. (2011). Scikit-learn: machine learning in Python. "
    "Journal of Machine Learning Research 12, 2825–2830."
)
TRANSFORMERS = mark_citation(
    "Wolf et al. (2020). Transformers: state-of-the-art natural language processing. EMNLP: System Demonstrations."
)
ANTS = mark_citation(
    "Avants et al. (2011). A reproducible evaluation of ANTs similarity metric performance in brain image "
    "registration. NeuroImage 54, 2033–2044."
)
SIMPLE_ITK = mark_citation("Lowekamp et al. (2013). The design of SimpleITK. Frontiers in Neuroinformatics 7, 45.")
ACTIVATION_PATTERNS = mark_citation(
    "Haufe et al. (2014). On the interpretation of weight vectors of linear models in multivariate neuroimaging. "
    "NeuroImage 87, 96–110."
)
MNI_TEMPLATE = mark_citation(
    "Fonov et al. (2011). Unbiased average age-appropriate atlases for pediatric studies. NeuroImage 54, 313–327."
)
ENCODERS = {  # the start of a model type → the name and reference of that family
    "dinov2": "DINOv2 "
    + mark_citation(
        "Oquab et al. (2024). DINOv2: learning robust visual features without supervision. "
        "Transactions on Machine Learning Research."
    ),
    "dinov3": "DINOv3 " + mark_citation("Siméoni et al. (2026). DINOv3. Transactions on Machine Learning Research."),
}
COMBAT = mark_citation(
    "Johnson et al. (2007). Adjusting batch effects in microarray expression data using empirical Bayes methods. "
    "Biostatistics 8, 118–127."
)
AGE_BIAS = mark_citation("Cole et al. (2018). Brain age predicts mortality. Molecular Psychiatry.")
STATSMODELS = mark_citation(
    "Seabold and Perktold (2010). Statsmodels: econometric and statistical modeling with Python. "
    "Proceedings of the 9th Python in Science Conference."
)
BLOCK_PERMUTATIONS = mark_citation("Winkler et al. (2015). Multi-level block permutation. NeuroImage 123, 253–268.")
VARIANCE_INFLATION = mark_citation(
    "Nadeau and Bengio (2003). Inference for the generalization error. Machine Learning 52, 239–281."
)
EMPIRICAL_BAYES = mark_citation(
    "Kiefer and Wolfowitz (1956). Consistency of the maximum likelihood estimator in the presence of infinitely many "
    "incidental parameters. Annals of Mathematical Statistics 27, 887–906."
)
FALSE_DISCOVERY_RATE = mark_citation(
    "Benjamini and Hochberg (1995). Controlling the false discovery rate: a practical and powerful approach to "
    "multiple testing. Journal of the Royal Statistical Society B 57, 289–300."
)
PERMUTATION_TEST = mark_citation(
    "Ojala and Garriga (2010). Permutation tests for studying classifier performance. "
    "Journal of Machine Learning Research 11, 1833–1863."
)
WILSON_INTERVAL = mark_citation(
    "Wilson (1927). Probable inference, the law of succession, and statistical inference. "
    "Journal of the American Statistical Association 22, 209–212."
)
EFFECTIVE_SAMPLE_SIZE = mark_citation(
    "Korn and Graubard (1998). Confidence intervals for proportions with small expected number of positive counts "
    "estimated from survey data. Survey Methodology 24, 193–201."
)
PATTERN_SUBMODELS = mark_citation(
    "Fletcher Mercaldo and Blume (2020). Missing data and prediction: the pattern submodel. Biostatistics 21, 236–252."
)

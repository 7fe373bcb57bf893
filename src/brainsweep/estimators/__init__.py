"""The scikit-learn estimators that are fitted on features and labels: probes, and the corrections before them."""

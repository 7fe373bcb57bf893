"""The Python interface for analyses: the results of a study, and a method as a scikit-learn transformer."""

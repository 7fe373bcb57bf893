"""Multiscale volumetric reduction (MVR): section 3 and appendix A.3 of arXiv 2609.35405."""

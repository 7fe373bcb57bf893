"""Every settings class of a study. Importing this package loads no numerical library other than numpy."""

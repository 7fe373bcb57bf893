"""One class for each kind of job. A class describes the job to Snakemake, and a stage does its work."""

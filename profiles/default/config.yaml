# Snakemake applies this to every run, beside any --profile.
keep-going: true # a scan that fails must not stop the others
rerun-incomplete: true # a killed job starts again, and keeps the scans that it had finished
scheduler: greedy # the default solves an integer program before each submission
force-use-threads: true # each job starts its own process, which is quicker than a new Snakemake

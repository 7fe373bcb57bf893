# A cohort's own files.


rule folds:
    """Start a run if only a cohort's folds are missing or truncated. Every run saves them when it starts."""
    output:
        update(paths.get_folds_path("{cohort}")),
    log:
        paths.get_log_path("folds", "{cohort}"),
    localrule: True
    params:
        key=rule_functions.bind_key("folds"),
    shell:
        "echo saved {output:q} >{log:q}"


rule synthesise:
    """Generate the heads and the table of a synthetic cohort."""
    input:
        unpack(rule_functions.bind_inputs("synthesise")),
    output:
        paths.get_synthetic_table_path("{cohort}"),
    log:
        paths.get_log_path("synthesise", "{cohort}"),
    params:
        key=rule_functions.bind_key("synthesise"),
    run:
        run_script("synthesise_cohort.py", rule, wildcards, output, log, threads, resources)

# From features and labels to models and scores.


rule probe:
    """Fit each probe in each fold, and predict the subjects that the fold holds out."""
    input:
        unpack(
            rule_functions.bind_inputs(
                "probe", features=EncodeBatches, volumes=PreprocessBatch, scan_checks=SCAN_CHECK_JOBS
            )
        ),
    output:
        models=[paths.get_model_description_path("{task}", "{method}", "{level}", probe) for probe in study.probes],
        scores=paths.get_scores_path("{task}", "{method}", "{level}", None, is_trained=False),
    log:
        paths.get_log_path("probe", "{task}", "{method}", "{level}"),
    wildcard_constraints:
        task=match_tasks(lambda task: not task.supports_only_linear_probe),
        method=match_methods(lambda method: not method.linear_probe_only),
    threads: count_matrix_threads
    resources:
        mem_mb=rule_functions.bind_memory_mb("probe"),
        runtime=rule_functions.bind_runtime_minutes("probe"),
    params:
        key=rule_functions.bind_key("probe"),
    run:
        run_script("fit_probes.py", rule, wildcards, output, log, threads, resources)


# The same, for a method that supports only the linear probe.
use rule probe as linear_probe with:
    output:
        model=paths.get_model_description_path("{task}", "{method}", "{level}", "linear"),
        scores=paths.get_scores_path("{task}", "{method}", "{level}", None, is_trained=False),
    wildcard_constraints:
        task=match_tasks(lambda task: not task.supports_only_linear_probe),
        method=match_methods(lambda method: method.linear_probe_only),


# The same, for a task that supports only the linear probe.
use rule probe as linear_task_probe with:
    output:
        model=paths.get_model_description_path("{task}", "{method}", "{level}", "linear"),
        scores=paths.get_scores_path("{task}", "{method}", "{level}", None, is_trained=False),
    wildcard_constraints:
        task=match_tasks(lambda task: task.supports_only_linear_probe),
        method=match_any(study.methods),


rule score:
    """Apply each fold's probes to an external or simulated cohort."""
    input:
        unpack(rule_functions.bind_inputs("score", models=FitProbes, features=EncodeBatches, volumes=PreprocessBatch)),
    output:
        paths.get_scores_path("{task}", "{method}", "{level}", "{source}", is_trained=False),
    log:
        paths.get_log_path("score", "{task}", "{method}", "{level}", "{source}"),
    resources:
        mem_mb=rule_functions.bind_memory_mb("score"),
        runtime=rule_functions.bind_runtime_minutes("score"),
    params:
        key=rule_functions.bind_key("score"),
    run:
        run_script("fit_probes.py", rule, wildcards, output, log, threads, resources)


rule permute:
    """Refit the probes on permuted labels, for the permutation test."""
    input:
        unpack(rule_functions.bind_inputs("permute", models=FitProbes)),
    output:
        paths.get_permutations_path("{task}", "{method}", "{level}"),
    log:
        paths.get_log_path("permute", "{task}", "{method}", "{level}"),
    resources:
        mem_mb=rule_functions.bind_memory_mb("permute"),
        runtime=rule_functions.bind_runtime_minutes("permute"),
    params:
        key=rule_functions.bind_key("permute"),
    run:
        run_script("permute_labels.py", rule, wildcards, output, log, threads, resources)

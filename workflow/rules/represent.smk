# From volumes to features. No rule in this file reads a label.


rule weights:
    """Fetch the 2D encoder's weights on the submitting machine, since compute nodes are often offline."""
    input:
        unpack(rule_functions.bind_inputs("weights")),
    output:
        paths.WEIGHTS_PATH,
    log:
        paths.get_log_path("weights"),
    priority: 2
    localrule: True
    params:
        key=rule_functions.bind_key("weights"),
    run:
        run_script("fetch_encoder_weights.py", rule, wildcards, output, log, threads, resources)


rule summarise:
    """Extract what the fits need from one batch of volumes, once for all folds."""
    input:
        unpack(rule_functions.bind_inputs("summarise", volumes=PreprocessBatch)),
    output:
        paths.get_summary_manifest_path("{cohort}", "{method}", "{level}", "{batch}"),
    log:
        paths.get_log_path("summarise", "{cohort}", "{method}", "{level}", "{batch}"),
    resources:
        mem_mb=rule_functions.bind_memory_mb("summarise"),
        runtime=rule_functions.bind_runtime_minutes("summarise"),
    params:
        key=rule_functions.bind_key("summarise"),
    run:
        run_script("summarise_batch.py", rule, wildcards, output, log, threads, resources)


rule fit:
    """Fit one fold's reduction on the scans of the other folds."""
    input:
        unpack(rule_functions.bind_inputs("fit", summaries=SummariseBatch, scan_checks=SCAN_CHECK_JOBS)),
    output:
        paths.get_fit_manifest_path("{cohort}", "{method}", "{level}", "{fold}"),
    log:
        paths.get_log_path("fit", "{cohort}", "{method}", "{level}", "{fold}"),
    wildcard_constraints:
        method=match_methods(lambda method: method.fit_mode is FitMode.FIT_PER_FOLD),
    threads: count_matrix_threads
    resources:
        mem_mb=rule_functions.bind_memory_mb("fit"),
        runtime=rule_functions.bind_runtime_minutes("fit"),
    params:
        key=rule_functions.bind_key("fit"),
    run:
        run_script("fit_reduction_on_fold.py", rule, wildcards, output, log, threads, resources)


rule fit_corpus:
    """Fit one reduction for all folds on a corpus."""
    input:
        unpack(
            rule_functions.bind_inputs(
                "fit_corpus", summaries=SummariseBatch, volumes=PreprocessBatch, scan_checks=SCAN_CHECK_JOBS
            )
        ),
    output:
        paths.get_corpus_fit_manifest_path("{method}", "{level}"),
    log:
        paths.get_log_path("fit_corpus", "{method}", "{level}"),
    wildcard_constraints:
        method=match_methods(lambda method: method.fit_mode is FitMode.FIT_ON_CORPUS),
    threads: count_matrix_threads
    resources:
        mem_mb=rule_functions.bind_memory_mb("fit_corpus"),
        runtime=rule_functions.bind_runtime_minutes("fit_corpus"),
    params:
        key=rule_functions.bind_key("fit_corpus"),
    run:
        run_script("fit_reduction_on_corpus.py", rule, wildcards, output, log, threads, resources)


rule encode:
    """Compute the features of a group of batches with a neural network, under every fold's fit."""
    input:
        unpack(
            rule_functions.bind_inputs(
                "encode",
                volumes=PreprocessBatch,
                fits=FIT_JOBS,
                encoder_weights=FetchEncoderWeights,
                shared_features=EncodeBatches,
            )
        ),
    output:
        paths.get_features_manifest_path("{cohort}", "{method}", "{level}", "{source}", "{batch}"),
    log:
        paths.get_log_path("encode", "{cohort}", "{method}", "{level}", "{source}", "{batch}"),
    wildcard_constraints:
        method=match_methods(lambda method: method.uses_network),
    priority: 2
    threads: count_network_threads
    resources:
        mem_mb=rule_functions.bind_memory_mb("encode"),
        runtime=rule_functions.bind_runtime_minutes("encode"),
        gpu_slot=count_gpu_slots,
    params:
        key=rule_functions.bind_key("encode"),
    run:
        run_script("encode_batches.py", rule, wildcards, output, log, threads, resources)


rule compute_features:
    """Compute the features of one batch for a method that has no neural network, and so needs no GPU."""
    input:
        unpack(
            rule_functions.bind_inputs(
                "compute_features", volumes=PreprocessBatch, fits=FIT_JOBS, shared_features=EncodeBatches
            )
        ),
    output:
        paths.get_features_manifest_path("{cohort}", "{method}", "{level}", "{source}", "{batch}"),
    log:
        paths.get_log_path("compute_features", "{cohort}", "{method}", "{level}", "{source}", "{batch}"),
    wildcard_constraints:
        method=match_methods(lambda method: not method.uses_network),
    resources:
        mem_mb=rule_functions.bind_memory_mb("compute_features"),
        runtime=rule_functions.bind_runtime_minutes("compute_features"),
    params:
        key=rule_functions.bind_key("compute_features"),
    run:
        run_script("encode_batches.py", rule, wildcards, output, log, threads, resources)

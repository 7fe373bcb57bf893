# 3D encoders, pretrained without labels or imported.


rule pretrain:
    """Pretrain one 3D encoder for all folds on a corpus."""
    input:
        unpack(
            rule_functions.bind_inputs(
                "pretrain", summaries=SummariseBatch, volumes=PreprocessBatch, scan_checks=SCAN_CHECK_JOBS
            )
        ),
    output:
        paths.get_pretraining_manifest_path("{method}", "{level}"),
    log:
        paths.get_log_path("pretrain", "{method}", "{level}"),
    wildcard_constraints:
        method=match_methods(lambda method: method.fit_mode is FitMode.PRETRAIN_ON_CORPUS),
    priority: 2
    threads: count_network_threads
    resources:
        mem_mb=rule_functions.bind_memory_mb("pretrain"),
        runtime=rule_functions.bind_runtime_minutes("pretrain"),
        gpu_slot=count_gpu_slots,
    params:
        key=rule_functions.bind_key("pretrain"),
    run:
        run_script("pretrain_on_corpus.py", rule, wildcards, output, log, threads, resources)


rule pretrain_fold:
    """Pretrain one fold's 3D encoder on the scans of the other folds."""
    input:
        unpack(
            rule_functions.bind_inputs(
                "pretrain_fold", summaries=SummariseBatch, volumes=PreprocessBatch, scan_checks=SCAN_CHECK_JOBS
            )
        ),
    output:
        paths.get_fit_manifest_path("{cohort}", "{method}", "{level}", "{fold}"),
    log:
        paths.get_log_path("pretrain_fold", "{cohort}", "{method}", "{level}", "{fold}"),
    wildcard_constraints:
        method=match_methods(lambda method: method.fit_mode is FitMode.PRETRAIN_PER_FOLD),
    priority: 2
    threads: count_network_threads
    resources:
        mem_mb=rule_functions.bind_memory_mb("pretrain_fold"),
        runtime=rule_functions.bind_runtime_minutes("pretrain_fold"),
        gpu_slot=count_gpu_slots,
    params:
        key=rule_functions.bind_key("pretrain_fold"),
    run:
        run_script("pretrain_on_fold.py", rule, wildcards, output, log, threads, resources)


rule import_encoder:
    """Store a 3D encoder that was pretrained elsewhere, or is left untrained."""
    input:
        unpack(rule_functions.bind_inputs("import_encoder", volumes=PreprocessBatch, scan_checks=SCAN_CHECK_JOBS)),
    output:
        paths.get_pretraining_manifest_path("{method}", "{level}"),
    log:
        paths.get_log_path("import_encoder", "{method}", "{level}"),
    wildcard_constraints:
        method=match_methods(lambda method: method.fit_mode is FitMode.IMPORTED),
    resources:
        mem_mb=rule_functions.bind_memory_mb("import_encoder"),
    params:
        key=rule_functions.bind_key("import_encoder"),
    run:
        run_script("import_encoder.py", rule, wildcards, output, log, threads, resources)

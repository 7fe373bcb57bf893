# From raw scans to preprocessed volumes. A job reads the scans that the plan lists, and their signatures are in its key.


rule preprocess:
    """Preprocess one batch of scans at one level."""
    input:
        unpack(rule_functions.bind_inputs("preprocess", synthetic_scans=SynthesiseCohort)),
    output:
        paths.get_preprocess_manifest_path("{cohort}", "{level}", "{batch}"),
    log:
        paths.get_log_path("preprocess", "{cohort}", "{level}", "{batch}"),
    wildcard_constraints:
        level=match_any(level for level in LEVEL_DEFINITIONS if level != SEGMENTED_LEVEL),
    priority: 1
    resources:
        mem_mb=rule_functions.bind_memory_mb("preprocess"),
        runtime=rule_functions.bind_runtime_minutes("preprocess"),
    params:
        key=rule_functions.bind_key("preprocess"),
    run:
        run_script("preprocess_batch.py", rule, wildcards, output, log, threads, resources)


rule segment:
    """Segment the T1 scans of one batch into anatomical regions, once for all levels, methods and tasks."""
    input:
        unpack(rule_functions.bind_inputs("segment", synthetic_scans=SynthesiseCohort)),
    output:
        paths.get_preprocess_manifest_path("{cohort}", "{level}", "{batch}"),
    log:
        paths.get_log_path("segment", "{cohort}", "{level}", "{batch}"),
    wildcard_constraints:
        level=SEGMENTED_LEVEL,
    priority: 2
    threads: count_network_threads
    resources:
        mem_mb=rule_functions.bind_memory_mb("segment"),
        runtime=rule_functions.bind_runtime_minutes("segment"),
        gpu_slot=count_gpu_slots,
    params:
        key=rule_functions.bind_key("segment"),
    run:
        run_script("segment_batch.py", rule, wildcards, output, log, threads, resources)


rule volume:
    """Preprocess one scan, when the user names its volume as a target."""
    input:
        unpack(rule_functions.bind_inputs("volume", synthetic_scans=SynthesiseCohort)),
    output:
        update(paths.get_volume_path("{cohort}", "{level}", "{scan}")),
    log:
        paths.get_log_path("volume", "{cohort}", "{level}", "{scan}"),
    resources:
        mem_mb=rule_functions.bind_memory_mb("volume"),
        runtime=rule_functions.bind_runtime_minutes("volume"),
    params:
        key=rule_functions.bind_key("volume"),
    run:
        run_script("preprocess_scan.py", rule, wildcards, output, log, threads, resources)


rule validate_scans:
    """Fail with a list of scans if any could not be preprocessed, or are copies of each other."""
    input:
        unpack(rule_functions.bind_inputs("validate_scans", volumes=PreprocessBatch)),
    output:
        paths.SCREENED_PATH,
    log:
        paths.get_log_path("validate_scans"),
    priority: 1
    retries: 0
    localrule: True
    params:
        key=rule_functions.bind_key("validate_scans"),
    run:
        run_script("validate_scans.py", rule, wildcards, output, log, threads, resources)


rule find_duplicate_subjects:
    """Fail with a list of pairs if any two subjects appear to be one person."""
    input:
        unpack(
            rule_functions.bind_inputs("find_duplicate_subjects", volumes=PreprocessBatch, scan_checks=SCAN_CHECK_JOBS)
        ),
    output:
        paths.DUPLICATES_PATH,
    log:
        paths.get_log_path("find_duplicate_subjects"),
    priority: 1
    retries: 0
    threads: count_matrix_threads
    resources:
        mem_mb=rule_functions.bind_memory_mb("find_duplicate_subjects"),
        runtime=rule_functions.bind_runtime_minutes("find_duplicate_subjects"),
    params:
        key=rule_functions.bind_key("find_duplicate_subjects"),
    run:
        run_script("find_duplicate_subjects.py", rule, wildcards, output, log, threads, resources)

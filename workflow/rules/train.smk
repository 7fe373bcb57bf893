# Networks that are trained on the labels, in place of probes on fixed features.


rule train:
    """Train one fold's network on the labels of the other folds."""
    input:
        unpack(
            rule_functions.bind_inputs(
                "train",
                volumes=PreprocessBatch,
                fits=FIT_JOBS,
                encoder_weights=FetchEncoderWeights,
                scan_checks=SCAN_CHECK_JOBS,
            )
        ),
    output:
        paths.get_training_manifest_path("{task}", "{method}", "{level}", "{fold}"),
    log:
        paths.get_log_path("train", "{task}", "{method}", "{level}", "{fold}"),
    priority: 2
    threads: count_network_threads
    resources:
        mem_mb=rule_functions.bind_memory_mb("train"),
        runtime=rule_functions.bind_runtime_minutes("train"),
        gpu_slot=count_gpu_slots,
    params:
        key=rule_functions.bind_key("train"),
    run:
        run_script("train_network.py", rule, wildcards, output, log, threads, resources)


rule assess:
    """Score each fold's network on the subjects that the fold holds out."""
    input:
        unpack(rule_functions.bind_inputs("assess", networks=TrainNetwork, volumes=PreprocessBatch)),
    output:
        model=paths.get_model_description_path("{task}", "{method}", "{level}", "head"),
        scores=paths.get_scores_path("{task}", "{method}", "{level}", None, is_trained=True),
    log:
        paths.get_log_path("assess", "{task}", "{method}", "{level}"),
    wildcard_constraints:
        task=match_tasks(lambda task: not isinstance(task, SegmentationSettings)),
    priority: 2
    threads: count_network_threads
    resources:
        mem_mb=rule_functions.bind_memory_mb("assess"),
        runtime=rule_functions.bind_runtime_minutes("assess"),
        gpu_slot=count_gpu_slots,
    params:
        key=rule_functions.bind_key("assess"),
    run:
        run_script("assess_network.py", rule, wildcards, output, log, threads, resources)


# The same, for a segmentation.
use rule assess as assess_masks with:
    output:
        model=paths.get_model_description_path("{task}", "{method}", "{level}", "decoder"),
        scores=paths.get_scores_path("{task}", "{method}", "{level}", None, is_trained=True),
    wildcard_constraints:
        task=match_tasks(lambda task: isinstance(task, SegmentationSettings)),


# Score each fold's network on an external or simulated cohort.
use rule assess as assess_external with:
    input:
        unpack(rule_functions.bind_inputs("assess_external", networks=TrainNetwork, volumes=PreprocessBatch)),
    output:
        paths.get_scores_path("{task}", "{method}", "{level}", "{source}", is_trained=True),
    log:
        paths.get_log_path("assess_external", "{task}", "{method}", "{level}", "{source}"),
    wildcard_constraints:
        task=match_any(study.tasks),
    params:
        key=rule_functions.bind_key("assess_external"),

# The tables, pages and maps that the user reads.


rule summarise_qc:
    """Write the tables of preprocessing quality and cost, and of the regional volumes, even if some scans failed."""
    input:
        unpack(rule_functions.bind_inputs("summarise_qc", volumes=PreprocessBatch)),
    output:
        qc=paths.QC_PATH,
        cost=paths.COST_PATH,
        regional_volumes=paths.REGIONAL_VOLUMES_PATH,
    log:
        paths.get_log_path("summarise_qc"),
    priority: 1
    localrule: True
    params:
        key=rule_functions.bind_key("summarise_qc"),
    run:
        run_script("summarise_qc.py", rule, wildcards, output, log, threads, resources)


rule cost_page:
    """Write the page of preprocessing quality and cost."""
    input:
        unpack(rule_functions.bind_inputs("cost_page", qc_table=SummariseQc)),
    output:
        paths.COST_PAGE_PATH,
    log:
        paths.get_log_path("cost_page"),
    params:
        key=rule_functions.bind_key("cost_page"),
    run:
        run_script("write_cost_page.py", rule, wildcards, output, log, threads, resources)


rule report:
    """Analyse the scores, and write the report's tables and page."""
    input:
        unpack(
            rule_functions.bind_inputs(
                "report",
                scores=(FitProbes, AssessNetwork),
                permutations=PermuteLabels,
                fits=FIT_JOBS,
                qc_table=SummariseQc,
                scan_checks=SCAN_CHECK_JOBS,
            )
        ),
    output:
        REPORT_FILES,
        list_card_paths(workflow_run.plan),
    log:
        paths.get_log_path("report"),
    resources:
        # The estimate covers the learning curves and the maps, but not the analysis or the figures.
        mem_mb=rule_functions.bind_memory_mb("report", base_mb=6000),
        runtime=rule_functions.bind_runtime_minutes("report", base_minutes=60),
    params:
        key=rule_functions.bind_key("report"),
    run:
        run_script("write_report.py", rule, wildcards, output, log, threads, resources)


rule map:
    """Map the voxels that covary with one model's prediction."""
    input:
        unpack(rule_functions.bind_inputs("map", scores=(FitProbes, AssessNetwork))),
    output:
        paths.list_map_paths("{task}", "{method}", "{level}"),
    log:
        paths.get_log_path("map", "{task}", "{method}", "{level}"),
    resources:
        mem_mb=rule_functions.bind_memory_mb("map"),
        runtime=rule_functions.bind_runtime_minutes("map", base_minutes=60),
    params:
        key=rule_functions.bind_key("map"),
    run:
        run_script("write_map.py", rule, wildcards, output, log, threads, resources)

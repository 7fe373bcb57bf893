# snakemake all --cores 8 --configfile study.yaml

import os
from pathlib import Path

from snakemake.utils import min_version

from brainsweep.execution.locking import PLAN_VARIABLE
from brainsweep.execution.run import STUDY_VARIABLE, ScheduledJob, WorkflowRun
from brainsweep.preprocess.regions.weights import WEIGHTS_VARIABLE
from brainsweep.utils import paths

min_version("9.27")

# Snakemake would merge a --configfile into a default one, so the demo's is loaded only when none is given.
study_paths = list(workflow.overwrite_configfiles)
if STUDY_VARIABLE in os.environ:
    study_paths.insert(0, Path(os.environ[STUDY_VARIABLE]))

workflow_run = WorkflowRun(
    study_paths or [Path(workflow.basedir, "config/config.yaml")],
    workflow.config_settings.config,
    is_cluster_job=not workflow.is_main_process,
    is_dry_run=workflow.output_settings.dryrun,
)
study = workflow_run.plan.study
rule_functions = workflow_run.rule_functions


# Unlike Slurm, most schedulers give a job only the variables that are declared here.
envvars:
    PLAN_VARIABLE,


if WEIGHTS_VARIABLE in os.environ:

    envvars:
        WEIGHTS_VARIABLE,


include: "workflow/rules/common.smk"
include: "workflow/rules/cohort.smk"
include: "workflow/rules/preprocess.smk"
include: "workflow/rules/represent.smk"
include: "workflow/rules/pretrain.smk"
include: "workflow/rules/evaluate.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/report.smk"


rule all:
    """Run the whole study, up to its report."""
    default_target: True
    input:
        workflow_run.graph.list_targets(),


rule cost:
    """Preprocess, and report each level's cost and quality. Nothing is fitted."""
    input:
        paths.COST_PAGE_PATH,
        paths.COST_PATH,
        paths.QC_PATH,
        paths.SCREENED_PATH,


onstart:
    if workflow.local_exec:
        # With a rate limit, each job that ends adds a timer that ranks all the waiting jobs again.
        workflow.scheduler.job_rate_limiter = None
    scheduled_jobs = [
        ScheduledJob(
            job_id=workflow.dag.jobid(job),
            rule_name=job.rule.name,
            wildcards=job.wildcards_dict,
            log_path=str(job.log[0]),
            uses_local_gpu=bool(job.resources.get("gpu_slot")),
        )
        for job in workflow.dag.needrun_jobs()
        if job.log
    ]
    workflow_run.start(scheduled_jobs, is_on_cluster=not workflow.local_exec)


onsuccess:
    workflow_run.finish()


onerror:
    workflow_run.finish()

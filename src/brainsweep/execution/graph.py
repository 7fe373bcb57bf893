"""The dependency graph of a study's jobs, and each job's key.

A job's key is a digest of everything that the job uses, including the keys of its dependencies. Each rule passes it
to Snakemake as a parameter, so Snakemake sees every change, whatever the files' modification times are.
"""

from collections.abc import Iterator
from pathlib import Path

from brainsweep.cohorts.plan import Plan
from brainsweep.execution.job import Job
from brainsweep.execution.jobs.cards import list_card_paths
from brainsweep.execution.jobs.reports import (
    REPORT_FILES,
    SummariseQc,
    WriteCostPage,
    WriteMap,
    WriteReport,
    create_scoring_job,
)
from brainsweep.utils import paths
from brainsweep.utils.hashing import compute_digest


class JobGraph:
    """The jobs of one plan. Dependencies and keys are computed on demand, and cached.

    Parameters
    ----------
    plan
        The study with its tables resolved.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._dependencies: dict[Job, list[Job]] = {}
        self._keys: dict[Job, str] = {}

    def get_dependencies(self, job: Job) -> list[Job]:
        """Return the direct dependencies of `job`, without duplicates."""
        if job not in self._dependencies:
            self._dependencies[job] = list(dict.fromkeys(job.get_dependencies()))
        return self._dependencies[job]

    def get_key(self, job: Job) -> str:
        """Return a digest of the parameters, the input signature and the dependencies' keys of `job`."""
        if job not in self._keys:
            dependency_keys = [self.get_key(dependency) for dependency in self.get_dependencies(job)]
            self._keys[job] = compute_digest(job.get_parameters(), job.get_input_signature(), dependency_keys)
        return self._keys[job]

    def iterate_input_jobs(self, job: Job) -> Iterator[Job]:
        """Yield the jobs whose output files are the inputs of `job`.

        A dependency that has no output file is replaced by its own input jobs.
        """
        for dependency in self.get_dependencies(job):
            if dependency.get_output_path():
                yield dependency
            else:
                yield from self.iterate_input_jobs(dependency)

    def list_jobs(self, final_job: Job | None = None) -> list[Job]:
        """List the jobs that lead to `final_job`, each after its dependencies.

        Parameters
        ----------
        final_job
            The last job of the list. By default, the one that writes the report.

        Returns
        -------
        list of Job
            Only jobs that have an output file.
        """
        ordered_jobs: dict[Job, None] = {}

        def visit_job(job: Job) -> None:
            if job in ordered_jobs:
                return
            for dependency in self.get_dependencies(job):
                visit_job(dependency)
            ordered_jobs[job] = None

        visit_job(final_job or WriteReport(self.plan))
        return [job for job in ordered_jobs if job.get_output_path()]

    def list_targets(self) -> list[str]:
        """List the input files of the rule `all`.

        Snakemake ignores a missing intermediate file, so the list names every file that a user might delete.
        """
        job_outputs = [str(job.get_output_path()) for job in self.list_jobs()]
        fold_tables = [str(paths.get_folds_path(name)) for name, cohort in self.plan.cohorts.items() if cohort.folds]
        on_request_prefixes = (str(paths.COST_PAGE_PATH), str(paths.MAPS_DIRECTORY))
        published_files = [path for path in self.get_published_keys() if not path.startswith(on_request_prefixes)]
        return [*job_outputs, *fold_tables, *published_files]

    def get_published_keys(self) -> dict[str, str]:
        """Map the path of each model.json, map and report file to the key of the job that writes it."""
        plan = self.plan
        paths_by_job: dict[Job, list[Path]] = {
            WriteReport(plan): [*REPORT_FILES, *list_card_paths(plan)],
            SummariseQc(plan): [paths.COST_PATH, paths.QC_PATH, paths.REGIONAL_VOLUMES_PATH],
            WriteCostPage(plan): [paths.COST_PAGE_PATH],
        }
        for task, method, level in plan.list_model_keys():
            paths_by_job[create_scoring_job(plan, task, method, level)] = [
                paths.get_model_description_path(task, method, level, probe) for probe in plan.list_probes(task, method)
            ]
        for task, method, level in plan.mappable_models:
            paths_by_job[WriteMap(plan, task, method, level)] = paths.list_map_paths(task, method, level)
        return {str(path): self.get_key(job) for job, job_paths in paths_by_job.items() for path in job_paths}

"""A correction to the job states that Snakemake's Slurm plugin sees. It replaces a private function of the plugin."""

import asyncio
import getpass
import subprocess
from typing import Any

# The plugin recognises only a plain CANCELLED. It expects Slurm to requeue these, which Slurm does not always do.
AMBIGUOUS_STATES = ("PREEMPTED", "NODE_FAIL", "CANCELLED by")


def patch_job_status_query() -> None:
    """Wrap the plugin's `query_job_status` with `mark_ended_jobs_cancelled`, for the rest of this process.

    Snakemake would otherwise wait for ever for a job that left the queue in one of `AMBIGUOUS_STATES`.
    """
    import snakemake_executor_plugin_slurm as plugin  # imports Snakemake, which only a run on a cluster needs

    query_job_status = plugin.query_job_status

    async def query_corrected_job_status(*arguments: Any) -> tuple[dict[str, str] | None, float | None]:
        states, query_seconds = await query_job_status(*arguments)
        if states:
            states = await asyncio.to_thread(mark_ended_jobs_cancelled, states)
        return states, query_seconds

    plugin.query_job_status = query_corrected_job_status


def mark_ended_jobs_cancelled(states: dict[str, str]) -> dict[str, str]:
    """Replace an ambiguous state with CANCELLED for each job that has left Slurm's queue.

    Parameters
    ----------
    states
        The state of each job, by Slurm's job ID.

    Returns
    -------
    dict
        The corrected states. A requeued job is still in the queue and keeps its state, as all do if `squeue` fails.
    """
    ambiguous_job_ids = {job_id for job_id, state in states.items() if state.startswith(AMBIGUOUS_STATES)}
    if not ambiguous_job_ids:
        return states
    command = ["squeue", "--noheader", "--format=%A", "--user", getpass.getuser()]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        return states
    ended_job_ids = ambiguous_job_ids - set(process.stdout.split())
    return states | dict.fromkeys(ended_job_ids, "CANCELLED")

"""One of the processes that Slurm's `srun` starts for a pretraining job.

Usage: python -m brainsweep.training.pretraining.worker CONFIG_PATH THREAD_COUNT
"""

import logging
import os
import sys
from pathlib import Path

from brainsweep.utils import hardware
from brainsweep.utils.errors import UserError, exit_on_user_error

logger = logging.getLogger("brainsweep")


def run_worker(config_path: Path, thread_count: int) -> None:
    """Join the process group, and do this process's part of the pretraining.

    The rank, the task count and the GPU index come from SLURM_PROCID, SLURM_NTASKS and SLURM_LOCALID. A process whose
    rank is at least the batch size returns without training.

    Parameters
    ----------
    config_path
        A `PretrainingConfig` as JSON, in a directory that every node can write to.
    thread_count
        The number of CPU threads of this process.

    Raises
    ------
    UserError
        If the run needs a GPU, and this process has none of its own.
    """
    hardware.configure_process(thread_count)
    # These come after the configuration, since torch reads its environment variables when it is imported.
    import torch
    from torch import distributed

    from brainsweep.training.pretraining.schedule import PretrainingSchedule
    from brainsweep.training.pretraining.trainer import Pretrainer, PretrainingConfig

    rank = int(os.environ["SLURM_PROCID"])
    task_count = int(os.environ["SLURM_NTASKS"])
    local_rank = int(os.environ["SLURM_LOCALID"])
    config = PretrainingConfig.model_validate_json(config_path.read_bytes())
    batch_size = PretrainingSchedule(config.settings, len(config.token_paths)).batch_size
    process_count = min(task_count, batch_size)
    if rank >= process_count:  # a batch has no volume for this process
        return

    logging.basicConfig(stream=sys.stdout, format=f"rank {rank}: %(message)s")
    logger.setLevel(logging.INFO)
    if config.use_gpu:
        hardware.require_gpu()
        if local_rank >= torch.cuda.device_count():
            raise UserError("A node has more pretraining tasks than GPUs. Check `gpus_per_node` in the profile.")
        hardware.select_gpu(local_rank)

    # A rendezvous through a file needs no address and no free port.
    rendezvous_path = config_path.with_suffix(".rendezvous").absolute()
    distributed.init_process_group(
        "nccl" if config.use_gpu else "gloo",
        store=distributed.FileStore(str(rendezvous_path), process_count),
        rank=rank,
        world_size=process_count,
    )
    logger.info("one of %d, on %s", process_count, os.environ.get("SLURMD_NODENAME"))
    Pretrainer(config).run()
    distributed.destroy_process_group()


if __name__ == "__main__":
    with exit_on_user_error():
        run_worker(Path(sys.argv[1]), int(sys.argv[2]))

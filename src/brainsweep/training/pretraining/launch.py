"""Pretraining in worker processes that a launcher starts, such as Slurm's `srun`."""

import logging
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from brainsweep.training.pretraining.trainer import PretrainingConfig
from brainsweep.utils.errors import UserError
from brainsweep.utils.files import write_text

WORKER_MODULE = "brainsweep.training.pretraining.worker"

logger = logging.getLogger("brainsweep")


def launch_pretraining(config: PretrainingConfig, launcher_command: Sequence[str]) -> None:
    """Run pretraining in the launcher's processes, and copy their output to this job's log.

    This blocks until the launcher exits. The workers write the output files that `config` names.

    Parameters
    ----------
    config
        The settings, the corpus and the output files.
    launcher_command
        A command that runs the arguments appended to it once per task, with SLURM_PROCID, SLURM_NTASKS and
        SLURM_LOCALID set.

    Raises
    ------
    UserError
        If the launcher exits with a non-zero status.
    """
    shared_directory = config.checkpoint_path.parent  # unlike the system's temporary directory, visible on every node
    shared_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".launch-", dir=shared_directory) as launch_directory:
        config_path = Path(launch_directory, "config.json")
        write_text(config_path, config.model_dump_json())
        worker_command = [sys.executable, "-m", WORKER_MODULE, str(config_path), str(torch.get_num_threads())]
        with subprocess.Popen(
            [*launcher_command, *worker_command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as launcher:
            assert launcher.stdout is not None
            for line in launcher.stdout:
                logger.info(line.rstrip())
    if launcher.returncode:
        raise UserError(
            f"Pretraining stopped early in {config.encoder_path.parent}; its log says why. Run again to resume."
        )

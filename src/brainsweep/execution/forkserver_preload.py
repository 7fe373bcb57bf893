"""The start-up code of the fork server. Importing this module loads what several of the run's jobs will need."""

import gc
import json
import os
from contextlib import suppress
from importlib import import_module

from brainsweep.config.base import PreprocessingSettings
from brainsweep.execution.launch import JOB_PROCESS_MODULE, PRELOAD_VARIABLE
from brainsweep.utils import hardware


def preload_resources(module_names: list[str], levels: list[str], settings_json: str) -> None:
    """Import modules, and fill the caches that the jobs which use them would each fill.

    Parameters
    ----------
    module_names
        The modules to import.
    levels
        The preprocessing levels whose template and networks are loaded, if the pipeline is among the modules.
    settings_json
        The study's preprocessing settings.
    """
    modules = {name: import_module(name) for name in (JOB_PROCESS_MODULE, *module_names)}
    phantom = modules.get("brainsweep.preprocess.phantom")
    if phantom:
        phantom.make_head(50, False, 0)  # caches the anatomy that all synthetic heads share
    pipeline = modules.get("brainsweep.preprocess.pipeline")
    if pipeline:
        for level in levels:
            pipeline.preload_level(level, PreprocessingSettings.model_validate_json(settings_json))


# Threads and CUDA contexts do not survive a fork, so the server must create neither.
hardware.configure_process(thread_count=1)
hardware.hide_gpus()
with suppress(Exception):  # a job will meet the same error, and report it
    preload_resources(*json.loads(os.environ[PRELOAD_VARIABLE]))
gc.freeze()

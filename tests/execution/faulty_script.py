"""A job script that fails in the way that the job's `cohort` wildcard names."""

import os
import signal

from brainsweep.utils.errors import UserError

ERROR_CLASSES = {"user": UserError, "bug": EOFError}


def main(job):
    fault = job.cohort
    if fault == "memory":
        import torch  # only here, since each replacement worker would spend seconds on it

        raise torch.OutOfMemoryError
    if fault in ERROR_CLASSES:
        raise ERROR_CLASSES[fault](f"a fault of the kind {fault}")
    if fault != "none":
        os.kill(os.getpid(), signal.Signals[fault])

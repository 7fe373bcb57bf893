"""The base class of the jobs, which describes a unit of work without doing it.

A job is one instance of a Snakemake rule, and its dataclass fields are that rule's wildcards. It states its output,
its dependencies, its cost, and everything that its result depends on. The rule's script does the work.

Each file that a job stores has a cache key: a digest of the settings and inputs that it was computed from. Throughout
this package, a file is *current* if it is complete and has the expected cache key, and otherwise *stale*.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from brainsweep.cohorts.plan import Plan
from brainsweep.config.methods.base import EncoderShape
from brainsweep.config.study import Study
from brainsweep.utils.hashing import compute_digest

logger = logging.getLogger("brainsweep")

VOLUME_IO_MODULE = "brainsweep.preprocess.io.volumes"  # imports torch
TORCH_OPTIMISER_MODULE = "torch._dynamo"  # every torch optimiser imports it
VOLUME_READ_SECONDS = 0.3
CORE_OPERATIONS_PER_SECOND = 70e9  # from docs/performance.md
PASSES_PER_TRAINING_STEP = 3  # a training step costs about three forward passes
BYTES_PER_VOXEL = 4


class JobCost(NamedTuple):
    """The estimated resources that one job uses.

    Attributes
    ----------
    memory_mb
        Peak memory, without that of the imported libraries.
    seconds
        Time on one CPU core, without that of neural networks.
    operations
        Floating-point operations of neural networks, which a GPU may take over.
    disk_bytes
        Size of the files that the job stores.
    """

    memory_mb: float = 0
    seconds: float = 0
    operations: float = 0
    disk_bytes: float = 0

    @property
    def core_seconds(self) -> float:
        """The total time on one CPU core, with the neural networks."""
        return self.seconds + self.operations / CORE_OPERATIONS_PER_SECOND


@dataclass(frozen=True)
class Job:
    """A unit of work in a study. Two jobs are equal if their classes and wildcards are.

    Attributes
    ----------
    plan
        The study with its tables resolved.
    stage
        The heading under which `brainsweep check` and the progress view count the job.
    is_resumable
        Whether the job continues from a checkpoint after a scheduler's time limit has ended it.
    """

    plan: Plan = field(compare=False, repr=False)

    stage: ClassVar[str] = ""
    is_resumable: ClassVar[bool] = False

    def get_output_path(self) -> Path | None:
        """Return the file that marks the job as complete, or None for a node that only adds to other jobs' keys."""
        return None

    def get_parameters(self) -> object:
        """Return the version numbers and settings that the result depends on.

        They enter both the job's key, which Snakemake compares, and the cache key of each file that the job stores.
        """
        return None

    def get_input_signature(self) -> object:
        """Return what identifies the scans, table rows and user files that the job reads.

        It enters only the job's key. The cache key of a stored file holds the contents of its inputs instead.
        """
        return None

    def get_dependencies(self) -> Iterable["Job"]:
        """Return the jobs whose results this job reads."""
        return ()

    def estimate_cost(self, encoder_shape: EncoderShape) -> JobCost:
        """Estimate the job's memory, time and disk space, for a 2D encoder of `encoder_shape`."""
        return JobCost()

    def get_preload_modules(self) -> Iterable[str]:
        """Return the names of slow modules that the job imports, for a fork server to import once for all jobs."""
        return ()

    def compute_cache_key(self, *contents: object) -> str:
        """Compute a stored file's cache key from `get_parameters()` and `contents`, such as its inputs' keys."""
        return compute_digest(self.get_parameters(), contents)

    @property
    def wildcards(self) -> dict[str, Any]:
        """The job's wildcards by name: every field but `plan`."""
        return {item.name: getattr(self, item.name) for item in fields(self) if item.name != "plan"}

    @property
    def scan_count(self) -> int:
        """The number of scans in the job's batch, or 0 if its wildcards name no cohort and batch."""
        wildcards = self.wildcards
        cohort_name = wildcards.get("source") or wildcards.get("cohort")
        if not cohort_name or "batch" not in wildcards:
            return 0
        return len(self.plan.cohorts[cohort_name].batches[wildcards["batch"]])

    @property
    def study(self) -> Study:
        """The user's settings."""
        return self.plan.study

    @property
    def volume_size_mb(self) -> float:
        """The memory that one preprocessed volume takes."""
        return BYTES_PER_VOXEL * self.study.preprocessing.size**3 / 2**20

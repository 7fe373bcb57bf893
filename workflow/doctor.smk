# `brainsweep doctor --profile slurm`

import sys

from brainsweep.cli.doctor import ASSIGNED_VARIABLE
from brainsweep.execution.launch import is_gpu_requested


rule doctor:
    """Run the diagnostics on a node, with the resources that the profile gives to the GPU jobs of a study."""
    output:
        touch("done"),
    log:
        "doctor.log",
    threads: 4
    resources:
        mem_mb=8000,
        runtime=15,
    params:
        gpu_flag=lambda wildcards, resources: "1" if is_gpu_requested(resources) else "",
    shell:
        "{ASSIGNED_VARIABLE}={params.gpu_flag} {sys.executable:q} -m brainsweep doctor >{log} 2>&1"

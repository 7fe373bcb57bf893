# snakemake --profile slurm all --configfile study.yaml

# Your site. Where the account or a partition is null, Slurm's default is used.
__variables__:
  account: null
  cpu_partition: null
  gpu_partition: null
  gpu_model: a100 # as `sinfo -o %G` names it, or null for any
  pretraining_nodes: 2
  gpus_per_node: 4 # or 0, to use none

__use_yte__: true # lines that start with ? are filled in from the above
executor: slurm
jobs: 200
retries: 2 # each with twice the memory and time
latency-wait: 60
slurm-requeue: true # after pre-emption or a node's failure; finished scans and training steps are kept

default-resources:
  ?if account:
    slurm_account: ?account
  ?if cpu_partition:
    slurm_partition: ?cpu_partition
  mem_mb: 8000 # for the few rules that do not work out their own
  runtime: 60

set-resources:
  ?for rule in ["segment", "encode", "train", "assess", "assess_masks", "assess_external", "pretrain", "pretrain_fold", "doctor"]:
    ?rule:
      __variables__:
        count: ?gpus_per_node if "pretrain" in rule else min(gpus_per_node, 1)
        model: ?f"{gpu_model}:" if gpu_model else ""
        spread: ?"pretrain" in rule and pretraining_nodes * gpus_per_node > 1
      ?if gpu_partition:
        slurm_partition: ?gpu_partition
      tasks_per_gpu: 0 # or the plugin would add processes of its own
      ?if count and "-" not in model:
        gres: ?f"gpu:{model}{count}"
        ?if spread:
          slurm_extra: ?f"'--ntasks-per-node={count}'"
      ?elif count: # the plugin refuses a gres with a hyphen
        gpus: ?count
        slurm_extra: ?f"'--gpus-per-node={model}{count}{f' --ntasks-per-node={count}' * spread}'"
      ?if spread:
        mpi: srun
        nodes: ?pretraining_nodes
        tasks: ?pretraining_nodes * gpus_per_node

# A sweep as a SLURM job array. docs/slurm.md says more.
_target_: hydra_plugins.kernel_runner.launchers.SlurmLauncher

partition: null
account: null
timeout_min: 60        # for one array task
gpus_per_node: 1
gpu_type: null         # as in --gres=gpu:TYPE:1
wait: true             # false: submit and leave; go on with status, collect and cancel
cases_per_task: 16     # more where the backends of one shape, or max_tasks, need it
max_tasks: 1000

# The other keys of hydra-submitit-launcher.
name: runner
cpus_per_task: 2
mem_gb: null
qos: null
comment: null
constraint: null
exclude: null
gres: null             # replaces gpus_per_node and gpu_type
cpus_per_gpu: null
gpus_per_task: null
mem_per_gpu: null
mem_per_cpu: null
signal_delay_s: 30     # a task requeues itself this long before its time is up,
max_num_timeout: 3     # at most this many times
array_parallelism: 256
additional_parameters: {}
setup: null

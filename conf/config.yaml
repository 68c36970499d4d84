defaults:
  - _self_
  - kernel: null
  - shape: null      # left out: the kernel's default
  - dtype: null      # left out: the kernel's default
  - backend: null    # left out: all of the kernel's backends
  - recipe: null     # left out: usual
  - experiment: null

# Each of these is an axis too.
impl: null           # your function: mine.py:fn, mine.cu:fn or pkg.module:fn
problem: null        # in place of a kernel: a file in KernelBench's format, or a folder of them
inputs: null         # in place of a shape: a folder of calls that runner.capture recorded
baseline: auto       # auto, none, or a backend's name
device: auto         # auto, cuda, cpu
mode: fwd            # fwd, bwd, fwdbwd
seed: 0
timeout: 600         # seconds for one case
budget: null         # for `check` and `tune`: the seconds that one case may spend on its edges, or on its search
tuned: null          # a folder that `tune` wrote: each case takes the knobs of its winner
timer: auto          # auto (cupti on a GPU, wall on a CPU), cupti, events, graph, sustained, wall, none
trace: false         # save a profiler trace of one call
counters: true       # for `profile`: read the hardware's counters with ncu
sampling:
  warmup_s: 0.25
  budget_s: 1.5
  precision: 0.003   # stop once the 95% intervals are this close to their estimates
  min_samples: 6
  max_samples: 2000

# These hold for the whole sweep.
out: null            # left out: a new folder in outputs/
resume: false
dry_run: false
show: []             # more fields of the record to print under each row, as in [roofline,outputs]
in_process: false    # run one case in this process, for pdb, ncu and compute-sanitizer
gpus: 1              # how many GPUs to use at once, or all
compile_workers: auto  # how many cases compile side by side ahead of their turn; 0 for none
wandb:
  mode: auto         # auto (online when a key is configured, else offline), online, offline, disabled
  project: null      # left out: wandb's own setting, or kernel-runner
  entity: null

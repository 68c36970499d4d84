# @package _global_
# The elementwise steps of a MiniMax-H3 block: each alone, the three modulations in a row, and q and k together.
show: [roofline]
hydra:
  sweeper:
    params:
      kernel: rmsnorm_modulate,residual_modulate,modulate_chain,swiglu,qknorm_rope
      shape: 480p,768p
      kernel.norm: true,false
      kernel.both: false,true

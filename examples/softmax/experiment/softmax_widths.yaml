# @package _global_
defaults:
  - override /kernel: softmax
  - override /shape: tiny
hydra:
  sweeper:
    params:
      shape.columns: 256,1024,4096

# @package _global_
# Several heads that share their keys: one launch for all of them, against one for each.
defaults:
  - override /kernel: fmha
  - override /shape: hd64
  - override /backend: cute
kernel: {normalize: false}
shape: {q_len: 128, kv_len: 128}
seed: 42
baseline: cute  # with one launch
show: [dims, setup_s, cosine]
hydra:
  sweeper:
    params:
      backend.per_head: false,true
parts:
  few: {shape.batch: 1, shape.heads: [1, 2]}
  many: {shape.batch: 2, shape.heads: 8}

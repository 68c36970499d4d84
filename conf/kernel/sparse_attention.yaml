description: Block-sparse attention over video tiles, the kernel alone

inputs: runner.references.sparse_attention.inputs
reference: runner.references.sparse_attention.attention
cost: runner.references.sparse_attention.cost
metrics: runner.references.sparse_attention.metrics
precision: float32

options: {sparsity: 0.8}
constants: [mask, sizes]  # every backend builds its index in set-up
optional_outputs: [lse]
axes: [batch, head, row, column]

default_shape: 480p
shapes:
  tiny: {batch: 1, prefix: [70, 9], frames: 5, height: 6, width: 7, tile: 64, heads: 2, head_dim: 64}
  480p:
  768p:
  odd_tiles:
  even_tiles:
  tile256:

dtypes: [bf16, fp16]

recipes:
  gaussian: {inputs: {correlated: false}}

edges:
  every_tile_kept: {kernel.sparsity: 0.0}
  one_tile_kept: {kernel.sparsity: 1.0}
  no_prefix: {shape.prefix: []}
  tiles_of_256: {shape.tile: 256}

backends:
  triton:
    _target_: runner.kernels.sparse_attention.triton_forward.prepare
    knobs: {stages: null}
    min_sm: 90
  cute:
    _target_: runner.kernels.sparse_attention.cute.forward.prepare
    knobs: {stages: null}
  fastvideo:
    _target_: runner.kernels.sparse_attention.fastvideo.prepare
    knobs: {engine: sm90}
  fastvideo_triton: runner.kernels.sparse_attention.fastvideo.prepare
  flex: runner.kernels.sparse_attention.flex.prepare
  flashinfer: runner.kernels.sparse_attention.flashinfer_sparse.prepare
  eager: runner.references.sparse_attention.attention

baselines: [fastvideo, fastvideo_triton, flex, eager]

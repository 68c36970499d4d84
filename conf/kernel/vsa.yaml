description: Video sparse attention, the whole layer

inputs: runner.references.vsa.inputs
reference: runner.references.vsa.vsa
cost: runner.references.vsa.cost
precision: float32

options: {sparsity: 0.8}
stages: [scatter, pool, select, transpose, attend, gate, gather]
axes: [batch, token, head, column]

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
  signed: null  # it would bring back near ties between tiles, which the inputs are drawn to avoid

edges:
  every_tile_kept: {kernel.sparsity: 0.0}
  one_tile_kept: {kernel.sparsity: 1.0}
  no_prefix: {shape.prefix: []}
  tiles_of_256: {shape.tile: 256}

backends:
  triton:
    _target_: runner.kernels.vsa.layer.vsa
    knobs: {stages: null}
    min_sm: 90
  cute:
    _target_: runner.kernels.vsa.layer.vsa
    knobs: {language: cute, stages: null}
  fastvideo:
    _target_: runner.kernels.sparse_attention.fastvideo.prepare_layer
    knobs: {engine: sm90}
    requires: &compiled_glue [fastvideo_kernel, torch._inductor.compile_fx]
  fastvideo_triton:
    _target_: runner.kernels.sparse_attention.fastvideo.prepare_layer
    requires: *compiled_glue
  eager: runner.references.vsa.vsa

baselines: [fastvideo, fastvideo_triton, eager]

description: One whole MiniMax-H3 block

inputs: runner.references.h3_layer.inputs
reference: runner.references.h3_layer.block
oracle: runner.references.h3_layer.block  # named, so that a pass is not searched for flips of millions of codes
cost: runner.references.h3_layer.cost
metrics: runner.references.h3_layer.metrics
precision: float32

options: {linears: bf16, sparsity: 0.8, eps: 1.0e-6}  # linears: bf16, fp8, nvfp4
positional: [x, index, tables, cos, sin, layout]
constants: [w_qkvg, w_out, w_fc_in, w_fc_out, norm_weights, qk_weights]
stages: [norm, qkvg, qknorm, scatter, pool, select, transpose, attend, gate, gather, quantize, out, residual_norm, fc_in,
         swiglu, fc_out, residual]
axes: [batch, token, column]

default_shape: 480p
shapes:
  tiny: {batch: 1, prefix: [70, 9], frames: 5, height: 6, width: 7, tile: 64, hidden: 208, ffn: 176, heads: 2,
         head_dim: 64, rotary_dim: 48, table_rows: 3}
  480p:
  768p:

dtypes: [bf16]

recipes:
  gaussian: {inputs: {correlated: false}}

edges:
  fp8: {kernel.linears: fp8}
  nvfp4: {kernel.linears: nvfp4}
  fp8_batch: {kernel.linears: fp8, shape.batch: 3}
  every_tile_kept: {kernel.sparsity: 0.0}
  no_prefix: {shape.prefix: []}
  tiles_of_256: {shape.tile: 256}
  every_channel_rotates: {shape.rotary_dim: 64}

backends:
  cute:
    _target_: runner.kernels.h3_layer.ours.prepare
    knobs: {language: cute}
    dtypes: [bf16]
  triton:
    _target_: runner.kernels.h3_layer.ours.prepare
    knobs: {language: triton}
    min_sm: 90
  fastvideo:
    _target_: runner.kernels.h3_layer.peers.with_fastvideo
    knobs: {engine: sm90}
    requires: [fastvideo_kernel, torch._inductor.compile_fx]
  eager: runner.kernels.h3_layer.peers.eager

baselines: [fastvideo, eager]

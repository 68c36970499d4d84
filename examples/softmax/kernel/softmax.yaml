inputs: my_softmax.inputs
reference: my_softmax.reference
cost: my_softmax.cost
shapes:
  tiny: {rows: 37, columns: 1001}
  vocabulary: {rows: 4096, columns: 128256}
dtypes: [bf16, fp32]
backends:
  eager: my_softmax.reference
  fused: my_softmax.fused
baselines: [eager]

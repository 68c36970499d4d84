batch: 1
prefix: [64, 40]
frames: 8
height: 8
width: 8
tile: 64
heads: 4
head_dim: 128

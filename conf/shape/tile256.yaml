batch: 1
prefix: [100, 70]
frames: 8
height: 8
width: 16
tile: 256
heads: 4
head_dim: 128

batch: 1
prefix: [77, 46]
frames: 9
height: 6
width: 10
tile: 64
heads: 4
head_dim: 128

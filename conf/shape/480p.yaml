# A MiniMax-H3 block on a 480p video. Each kernel takes the dimensions that it has.
batch: 1
tokens: 15100
hidden: 5376
ffn: 14336
heads: 56
head_dim: 128
rotary_dim: 96
table_rows: 3
# The same tokens for sparse attention: text and audio, then the video, in tiles of 64.
prefix: [256, 414]
frames: 37
height: 15
width: 26
tile: 64

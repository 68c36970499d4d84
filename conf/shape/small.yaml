b: 2
sq: 256
sk: 256
h: 4
d: 32

# Large magnitudes: every floating-point input is multiplied.
scale: 8.0

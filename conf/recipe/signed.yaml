# Every floating-point element gets a random sign, weights included.
random_signs: true

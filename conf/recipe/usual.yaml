# The inputs as the kernel's input maker draws them.

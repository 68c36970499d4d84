requires: [triton]
install: pip install 'triton>=3.6'
devices: [cuda]
min_sm: 80
interpreter: TRITON_INTERPRET
compile_ahead: true

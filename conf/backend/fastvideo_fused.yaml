# FastVideo's Triton fusions for MiniMax-H3. Its package pins another torch, and they need none of its dependencies.
requires: [fastvideo, triton]
install: pip install --no-deps fastvideo==0.2.1
devices: [cuda]
min_sm: 80
compile_ahead: true

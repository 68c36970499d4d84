torch: float32

torch: float16

torch: float8_e4m3fn

torch: bfloat16

"""Running cases: in child processes, on several GPUs, or on a cluster. The parent never imports torch."""

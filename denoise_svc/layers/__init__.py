"""Building blocks that any model may use: linear layers, LoRA, attention, KV caches and kernels."""

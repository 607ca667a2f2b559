"""FLSAD: purify the aggregate by self-attention distillation."""

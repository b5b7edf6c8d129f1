"""Public knowledge: the bundle that `fedgen pretrain` makes, and fine-tuning and retrieval with it.

RAPID is by Jiang et al. (ICLR 2025, arXiv 2502.12794). docs/method.md and docs/pictures.md describe its use.
"""

"""PyTorch. Only `framework` may be imported where torch is not."""

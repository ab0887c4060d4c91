"""The attention that every package's stand-in computes, on tensors of shape (batch, length, heads, width)."""

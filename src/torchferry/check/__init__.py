"""Judging the findings of `torchferry check`, and printing them."""

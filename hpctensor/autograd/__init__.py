"""Reverse-mode differentiation: the tape, the backward pass, and recomputation."""

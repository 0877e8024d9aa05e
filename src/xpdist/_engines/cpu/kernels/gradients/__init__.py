"""Backward kernels, which compute vector-Jacobian products (VJPs) for the rows of one operand at a time."""

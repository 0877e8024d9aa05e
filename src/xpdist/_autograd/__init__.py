"""Results that carry gradients, for PyTorch's autograd and torch.func."""

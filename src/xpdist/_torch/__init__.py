"""What makes the calls behave as PyTorch's own operators do. Nothing here is imported before torch is."""

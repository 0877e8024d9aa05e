"""What the top-k and threshold reducers share: plans, their cost, and the two ways to select among pairs."""

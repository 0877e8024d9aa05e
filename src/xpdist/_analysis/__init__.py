"""The top-level functions that inspect or clean data and matrices of distances. Each loads on first use."""

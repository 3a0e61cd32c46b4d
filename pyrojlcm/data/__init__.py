"""Read and validate the user's tables, and evaluate formulas as tensors."""

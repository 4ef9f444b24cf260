"""A Triton solution for each built-in task. Each stands alone, as a candidate must, and no runner can read them."""

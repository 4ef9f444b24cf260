"""One scheduler for each GPU decides which judges hold its memory, and which of them has it alone."""

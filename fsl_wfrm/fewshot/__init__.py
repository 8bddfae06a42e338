"""Few-shot methods, the loop that fine-tunes them, and their evaluation on episodes."""

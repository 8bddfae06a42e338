"""The table of few-shot methods, and the parts that they are made of."""

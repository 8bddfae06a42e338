"""Domain generalisation: train on several domains, and score on one that was never seen."""

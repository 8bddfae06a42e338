"""Training a backbone on episodes."""

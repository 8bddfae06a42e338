"""The frozen ViT, and what an episode learns in it."""

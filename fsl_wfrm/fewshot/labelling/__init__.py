"""From unlabelled images to labels and a model."""

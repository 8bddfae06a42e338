"""From a user's support set to a model."""

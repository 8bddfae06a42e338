"""The network that domain generalisation trains, and its loss."""

"""A fitted model: its file, its predictions and its export."""

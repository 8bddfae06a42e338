"""Looking at a model: heat maps, inversion, suggestions and listings."""

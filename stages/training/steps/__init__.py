"""The steps that train a model."""

"""What model libraries know of their own models. Each plugin asks its library, and keeps no table of models."""

"""Finding plugins, ranking their offers, and routing operations to them. No torch."""

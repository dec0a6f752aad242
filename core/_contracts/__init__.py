"""What plugins and users are promised: hook specs, base classes, values, settings and errors. No torch."""

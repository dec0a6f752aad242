"""`exact=True`: random draws and batch statistics that do not depend on the ranks."""

"""Finds compilers, builds and loads the libraries, and chooses a device's kernel."""

"""Adapters that read a framework's models, call the stages, and give that framework's results."""

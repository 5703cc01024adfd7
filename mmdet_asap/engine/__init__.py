"""Loads configs, checkpoints and data for mmengine's Runner, and guards what it writes."""

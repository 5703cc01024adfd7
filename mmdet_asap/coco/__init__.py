"""Reads COCO annotations and results, and matches detections to objects. It needs no torch."""

"""COCO files as labelling tools write them, read alike for detectors and for rescoring."""

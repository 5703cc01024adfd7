"""From pictures to detections. Only a config, a live model or a .pt2 needs torch."""

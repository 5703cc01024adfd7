"""What `mmdet-asap benchmark` measures. The command and its files are public; this code is not."""

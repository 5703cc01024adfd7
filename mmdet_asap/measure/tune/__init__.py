"""`mmdet-asap tune`: the fastest config and file that keep a detector's accuracy."""

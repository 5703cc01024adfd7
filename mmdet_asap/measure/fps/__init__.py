"""`benchmark fps`: whole detectors side by side, with the time of each stage."""

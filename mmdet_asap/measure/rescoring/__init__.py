"""`rescore report`: what a rescorer changes, in tables and figures."""

"""`benchmark sweep`: one model's proposals under many settings, with the networks run once."""

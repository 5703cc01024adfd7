"""Time, accuracy and reports, and the commands that are built on them.

`subjects` runs detectors in turns, `timing` and `scoring` measure them, `advice` chooses among
them, and `report` writes the result. Those five need no detection framework.
"""

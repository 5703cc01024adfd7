"""Tells a user what was done to a model."""

import importlib
import logging
import sys


def log(text: str, warns: bool = False) -> None:
    message, level = f'mmdet_asap: {text}', logging.WARNING if warns else logging.INFO
    if 'mmengine' in sys.modules:  # its users read its log
        importlib.import_module('mmengine.logging').print_log(message, 'current', level)
    else:
        logging.getLogger(__package__).log(level, message)

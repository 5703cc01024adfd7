"""`mmdet-asap explain`: tells which parts of a config's model are ours, and why not the others."""

import argparse
from collections.abc import Sequence

from mmdet_asap.cli.run_flags import add_cfg_options, parse_options


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog='mmdet-asap explain',
        description='Show what is accelerated in each part of a model, and why not more.',
    )
    parser.add_argument('config', help='a config file, or the name of a shipped one')
    add_cfg_options(parser)
    args = parser.parse_intermixed_args(argv)

    import torch
    from mmengine.logging import MMLogger
    from mmengine.registry import init_default_scope

    from mmdet_asap import explain
    from mmdet_asap.engine.config_errors import config_errors
    from mmdet_asap.engine.configs import load_config
    from mmdet_asap.measure.detectors import build

    cfg = load_config(args.config, options=parse_options(args.cfg_options), splits=[])
    init_default_scope(cfg.get('default_scope') or 'mmdet')
    MMLogger.get_current_instance().setLevel('ERROR')  # the table says all that the log would
    with config_errors(cfg):
        print(explain(build(cfg, {}, torch.device('cpu'))))

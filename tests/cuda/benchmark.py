"""`python -m tests.cuda.benchmark` is `mmdet-asap kernels`, in a clone that is not installed."""

import sys

from mmdet_asap.cli.main import main

if __name__ == '__main__':
    main(['kernels', *sys.argv[1:]])

"""`mmdet-asap kernels`. Unlike the other benchmarks, it needs only torch."""

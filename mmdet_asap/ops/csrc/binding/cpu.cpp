// The library that is always loaded: it defines the ops, and gives them their CPU kernels.
#include "binding/op.h"

TORCH_LIBRARY(mmdet_asap, library) { asap::define_ops(library); }
TORCH_LIBRARY_IMPL(mmdet_asap, CPU, library) { asap::implement_ops(library); }
TORCH_LIBRARY_IMPL(mmdet_asap, Autograd, library) { asap::skip_autograd(library); }

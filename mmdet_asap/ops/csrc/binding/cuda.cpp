// The CUDA library. Loading it only defines `mmdet_asap_cuda::*`, so that its kernels can be
// checked before `enable` puts them behind the real ops.
#include "binding/op.h"

static void enable() {
  static torch::Library library(torch::Library::IMPL, "mmdet_asap", c10::DispatchKey::CUDA,
                                __FILE__, __LINE__);
  asap::implement_ops(library);
}

TORCH_LIBRARY(mmdet_asap_cuda, library) {
  asap::define_ops(library);
  library.def("enable", enable);
}

TORCH_LIBRARY_IMPL(mmdet_asap_cuda, CUDA, library) { asap::implement_ops(library); }
TORCH_LIBRARY_IMPL(mmdet_asap_cuda, Autograd, library) { asap::skip_autograd(library); }

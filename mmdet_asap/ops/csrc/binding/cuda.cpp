// The CUDA library. Loading it only defines `mmdet_asap_cuda::*`, so that a kernel can be
// checked before `enable` puts it behind the real op.
#include "binding/op.h"

static void enable(const std::string& name) {
  static torch::Library library(torch::Library::IMPL, "mmdet_asap", c10::DispatchKey::CUDA,
                                __FILE__, __LINE__);
  for (const asap::Op& op : asap::ops) {
    if (name == op.name) library.impl(op.name, op.function());
  }
}

TORCH_LIBRARY(mmdet_asap_cuda, library) {
  asap::define_ops(library);
  library.def("enable", enable);
}

TORCH_LIBRARY_IMPL(mmdet_asap_cuda, CUDA, library) { asap::implement_ops(library); }
TORCH_LIBRARY_IMPL(mmdet_asap_cuda, Autograd, library) { asap::skip_autograd(library); }

// The CUDA kernels. Each call queues its launches and returns; one that fails throws.
#pragma once

#include <cstddef>

#include "core/head.h"

namespace asap::cuda {

// Where one op's launches go. Its device is the current one.
class Queue {
 public:
  Queue(int device, void* stream) : device(device), stream(stream) {}

  // Uninitialised memory that lasts until the op's launches have run.
  template <class T>
  T* scratch(int64_t size) {
    return static_cast<T*>(allocate(size_t(size) * sizeof(T)));
  }

  const int device;
  void* const stream;

 protected:
  ~Queue() = default;
  virtual void* allocate(size_t bytes) = 0;
};

void rpn_proposals(const RpnProblem& problem, Queue& queue);
void detect(const HeadProblem& problem, Queue& queue);
void select(const SelectProblem& problem, Queue& queue);
void nms(const NmsProblem& problem, Queue& queue);
void multiclass_nms(const MulticlassProblem& problem, Queue& queue);
void asap_nms(const AsapProblem& problem, Queue& queue);

}  // namespace asap::cuda

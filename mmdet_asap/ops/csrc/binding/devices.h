// ASAP_KERNELS(run, Problem, on_cuda, on_cpu) defines run(tensor, problem), which calls the kernel
// for the tensor's device. Each library has the kernels of one device.
//
// Where mmcv is installed, its device registry finds the kernel. Elsewhere the call is direct, as
// torch's dispatcher has already chosen this library by the device.
#pragma once

#ifdef ASAP_CUDA_LIBRARY
#include "binding/on_cuda.h"
#define ASAP_DEVICE CUDA
#define ASAP_LAUNCH(on, problem, on_cuda, ...) launch(on, on_cuda, problem)
#else
#include "binding/on_cpu.h"
#define ASAP_DEVICE CPU
#define ASAP_LAUNCH(on, problem, on_cuda, ...) (__VA_ARGS__)(problem)
#endif

#ifdef ASAP_WITH_MMCV

#include "pytorch_device_registry.hpp"

#define ASAP_REGISTER(run, device, kernel) REGISTER_DEVICE_IMPL(run, device, kernel)
#define ASAP_KERNELS(run, Problem, ...)                                                          \
  void run(const at::Tensor& on, const Problem& given) { DISPATCH_DEVICE_IMPL(run, on, given); } \
  void run##_here(const at::Tensor& on, const Problem& given) {                                  \
    ASAP_LAUNCH(on, given, __VA_ARGS__);                                                         \
  }                                                                                              \
  ASAP_REGISTER(run, ASAP_DEVICE, run##_here)

#else

#define ASAP_KERNELS(run, Problem, ...) \
  void run(const at::Tensor& on, const Problem& given) { ASAP_LAUNCH(on, given, __VA_ARGS__); }

#endif

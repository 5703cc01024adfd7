// Goes in front of the real CUDA binding, so that CPU tensors stand for CUDA's.
#include <torch/library.h>
#include <torch/types.h>

#define CUDA CPU
#define kCUDA kCPU
#define is_cpu is_cuda

// Checks tensors and numbers, and turns them into the structs that kernels take.
#pragma once

#include <ATen/EmptyTensor.h>
#include <torch/types.h>

#include <algorithm>
#include <cmath>

#include "core/problems.h"

namespace asap {
namespace {

using at::IntArrayRef;
using at::Tensor;
using at::TensorList;
using Floats = c10::ArrayRef<double>;
using OptionalTensor = c10::optional<Tensor>;
using Triple = std::tuple<Tensor, Tensor, Tensor>;

void check_fraction(const char* name, double value) {
  TORCH_CHECK_VALUE(value >= 0 && value <= 1, name, " is ", value, ": set it between 0 and 1.");
}

int32_t checked_size(int64_t size) {
  TORCH_CHECK_VALUE(size <= kMaxCandidates, size, " candidates in one image are past the limit of ",
                    kMaxCandidates, ": split the input.");
  return int32_t(size);
}

int32_t checked_levels(size_t levels) {
  TORCH_CHECK_VALUE(levels >= 1 && levels <= kMaxLevels, "Got ", levels, " levels: pass 1 to ",
                    kMaxLevels, ".");
  return int32_t(levels);
}

// A limit of zero or less means none.
int32_t limited(int64_t size, int64_t limit) {
  return checked_size(limit > 0 ? std::min(size, limit) : size);
}

// The least fp32 score that is above a threshold.
float floor_above(double threshold) {
  TORCH_CHECK_VALUE(!std::isnan(threshold), "A score threshold is NaN: set it to a number.");
  if (threshold == -INFINITY) return -INFINITY;
  return std::nextafter(float(threshold), INFINITY);
}

// Means, stds, the greatest log ratio and, if it is not the opposite of that, the least.
Coder make_coder(Floats numbers) {
  TORCH_CHECK_VALUE(numbers.size() == 9 || numbers.size() == 10,
                    "The coder needs four means and four stds.");
  Coder coder;
  for (int i = 0; i < 4; ++i) {
    coder.means[i] = float(numbers[i]), coder.stds[i] = float(numbers[4 + i]);
  }
  coder.max_log_ratio = float(numbers[8]);
  coder.min_log_ratio = float(numbers.size() == 10 ? numbers[9] : -numbers[8]);
  return coder;
}

Frame make_frame(Floats at) {
  TORCH_CHECK_VALUE(at.size() == 5, "A frame needs five numbers.");
  return {float(at[0]), float(at[1]), float(at[2]), float(at[3]), float(at[4])};
}

// A negative minimum means none.
float least_size(double min_size) { return min_size < 0 ? -INFINITY : float(min_size); }

// Checks that an op's tensors share a device, and holds converted copies while the op runs.
class Arguments {
 public:
  explicit Arguments(const Tensor& first) : device_(first.device()) {}

  template <class T>
  const T* dense(const Tensor& tensor, at::ScalarType dtype) {
    check_device(tensor);
    const bool ready = tensor.scalar_type() == dtype && tensor.is_contiguous();
    return static_cast<const T*>((ready ? tensor : hold(tensor.to(dtype).contiguous())).data_ptr());
  }

  const Box* boxes(const Tensor& tensor) {
    TORCH_CHECK_VALUE(tensor.dim() == 2 && tensor.size(1) == 4, "boxes has shape ", tensor.sizes(),
                      ": pass (N, 4) corners. Rotated boxes are not supported.");
    return dense<Box>(tensor, at::kFloat);
  }

  template <class T>
  const T* one_per_box(const char* name, const Tensor& tensor, int64_t size, at::ScalarType dtype) {
    TORCH_CHECK_VALUE(tensor.dim() == 1 && tensor.size(0) == size, name, " has shape ",
                      tensor.sizes(), ": pass one for each of the ", size, " boxes.");
    return dense<T>(tensor, dtype);
  }

  Maps maps(const Tensor& tensor, int64_t batch) {
    check_device(tensor);
    TORCH_CHECK_VALUE(tensor.dim() == 4 && tensor.size(0) == batch, "A map has shape ",
                      tensor.sizes(), ": pass (images, channels, height, width) for ", batch,
                      " images.");
    const IntArrayRef size = tensor.sizes(), stride = tensor.strides();
    checked_size(size[1] * size[2] * size[3]);
    const at::ScalarType type = tensor.scalar_type();
    if (type != at::kFloat && type != at::kHalf && type != at::kBFloat16) {
      return maps(hold(tensor.to(at::kFloat)), batch);
    }
    return {tensor.data_ptr(),
            type == at::kFloat  ? DType::kFloat
            : type == at::kHalf ? DType::kHalf
                                : DType::kBFloat16,
            int32_t(size[1]),
            int32_t(size[2]),
            int32_t(size[3]),
            stride[0],
            stride[1],
            stride[2],
            stride[3]};
  }

  // convert(number) for each, in host memory.
  template <class Convert>
  const float* floats(Floats numbers, Convert convert) {
    std::vector<float>& list = lists_.emplace_back(numbers.size());
    std::transform(numbers.begin(), numbers.end(), list.begin(), convert);
    return list.data();
  }

  Lattice lattice(const Tensor& table) {
    TORCH_CHECK_VALUE(table.dim() == 2 && table.size(0) > 0 && table.size(1) >= Lattice::kHeader &&
                          (table.size(1) - Lattice::kHeader) % table.size(0) == 0,
                      "Not a neighbour table: build one with neighbor_table().");
    return {dense<int32_t>(table, at::kInt), int32_t(table.size(0)),
            int32_t((table.size(1) - Lattice::kHeader) / table.size(0))};
  }

  Tensor empty(IntArrayRef shape, at::ScalarType dtype) const {
    // The dispatcher would take a tenth of a small call's time.
    if (device_.is_cpu()) return Tensor(at::detail::empty_cpu(shape, dtype));
    return at::empty(shape, at::TensorOptions(device_).dtype(dtype));
  }

  Triple detections(int32_t limit, Detections& out) const {
    Tensor dets = empty({limit, 5}, at::kFloat), indices = empty({limit}, at::kLong);
    Tensor count = empty({}, at::kLong);
    out = {limit, dets.data_ptr<float>(), indices.data_ptr<int64_t>(), count.data_ptr<int64_t>()};
    return {std::move(dets), std::move(indices), std::move(count)};
  }

 private:
  void check_device(const Tensor& tensor) const {
    TORCH_CHECK_VALUE(tensor.device() == device_, "Got tensors on ", device_, " and on ",
                      tensor.device(), ": move them to one device.");
  }

  Tensor hold(Tensor tensor) { return copies_.emplace_back(std::move(tensor)); }

  at::Device device_;
  std::vector<Tensor> copies_;
  std::vector<std::vector<float>> lists_;
};

}  // namespace
}  // namespace asap

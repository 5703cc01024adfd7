// See ops/layers.py.
#pragma once

#include "binding/op.h"

namespace asap {
namespace cpu {
uint64_t hash_bytes(const char* bytes, int64_t size);
}
namespace {

// SplitMix64's finaliser. It can be undone, so one changed value always changes the result.
C10_ALWAYS_INLINE uint64_t chain(uint64_t hash, uint64_t value) {
  hash += value + 0x9e3779b97f4a7c15;
  hash = (hash ^ hash >> 30) * 0xbf58476d1ce4e5b9;
  hash = (hash ^ hash >> 27) * 0x94d049bb133111eb;
  return hash ^ hash >> 31;
}

// Hashes each tensor's type, shape and strides, and then its memory, in pieces of a fixed size so
// that the threads do not affect the result.
Tensor checksum(TensorList tensors) {
  constexpr int64_t kPieceBytes = 1 << 18;
  struct Piece {
    const char* bytes;
    int64_t size;
    uint64_t hash;
  };
  std::vector<Tensor> copies;
  std::vector<Piece> all;
  all.reserve(2 * tensors.size());
  std::vector<size_t> job_starts = {0};  // small pieces share a job
  uint64_t hash = 0;
  int64_t job_bytes = 0;
  for (const Tensor& given : tensors) {
    const bool dense = given.unsafeGetTensorImpl()->is_non_overlapping_and_dense();
    const Tensor& tensor = dense ? given : copies.emplace_back(given.clone());
    const IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    hash = chain(hash, uint64_t(tensor.scalar_type()) << 32 | sizes.size());
    for (size_t i = 0; i < sizes.size(); ++i) hash = chain(chain(hash, sizes[i]), strides[i]);
    const char* bytes = static_cast<const char*>(tensor.const_data_ptr());
    const int64_t size = tensor.numel() * tensor.element_size();
    TORCH_CHECK_VALUE(bytes || !size, "A tensor's memory has been freed: gather the weights first.");
    for (int64_t at = 0; at < size; at += kPieceBytes) {
      if (job_bytes >= kPieceBytes) job_starts.push_back(all.size()), job_bytes = 0;
      job_bytes += all.emplace_back(Piece{bytes + at, std::min(size - at, kPieceBytes), 0}).size;
    }
  }
  job_starts.push_back(all.size());
  Piece* const pieces = all.data();
  for_each_job(job_starts.size() - 1, [&](int job) {
    for (size_t i = job_starts[job], end = job_starts[job + 1]; i < end; ++i) {
      pieces[i].hash = cpu::hash_bytes(pieces[i].bytes, pieces[i].size);
    }
  });
  for (const Piece& piece : all) hash = chain(hash, piece.hash);
  const Tensor result = Tensor(at::detail::empty_cpu({}, at::kLong));
  *result.data_ptr<int64_t>() = int64_t(hash);
  return result;
}

ASAP_OP(checksum, checksum, "(Tensor[] tensors) -> Tensor")

}  // namespace
}  // namespace asap

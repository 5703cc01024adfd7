// A 3 x 3 convolution with stride 1 and padding 1, by Winograd's F(4 x 4, 3 x 3).
#pragma once

#include <cstdint>

namespace asap::cpu {

constexpr int kStrip = 16;      // output channels that lie together in the packed weights
constexpr int kPositions = 36;  // of a transformed 6 x 6 tile

// In the order of ops/layers.py. `low` and `high` bound a clamp, and `low` is a leak's slope.
enum class Activation { kClamp, kLeaky, kSwish, kHardswish };

// Maps are (batch, height, width, channels).
struct WinogradProblem {
  const float* in;
  const float* weights;   // (strips, kPositions, in_channels, kStrip)
  const float* bias;      // (strips * kStrip)
  const float* shortcut;  // added before the activation. It may be null, or `out` itself.
  float* out;
  int64_t batch, height, width, in_channels, out_channels;
  Activation activation;
  float low, high;
};

// Any order of the jobs, on any threads, gives the same bits.
int64_t winograd_jobs(const WinogradProblem& problem, int threads);
void winograd(const WinogradProblem& problem, int threads, int64_t job);

}  // namespace asap::cpu

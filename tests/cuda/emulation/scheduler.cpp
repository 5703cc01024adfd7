// Runs a kernel's threads as coroutines, in an order that is random and as uneven as CUDA allows:
// a block runs alone up to the next grid barrier, a warp up to the next block barrier, and a thread
// up to the next warp operation. A wait that some of its threads never reach is an error.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/runtime.cuh"

Coordinate threadIdx, blockIdx, blockDim, gridDim;
[[gnu::visibility("default")]] int64_t emulated_launches = 0;
// Of the multiprocessors that the card reports, how many the process may use.
[[gnu::visibility("default")]] int64_t emulated_share = INT64_MAX;
[[gnu::visibility("default")]] int64_t emulated_refusals = 0;

namespace emulation {
namespace {

constexpr unsigned kLanes = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;

struct Stop {
  Scope scope;
  const char* site;
};

// swapcontext makes a system call each time, so it only starts a coroutine.
struct Context {
  void* registers[5];
};

struct Thread {
  Context context;
  Stop stop;
  uint64_t value;
};

Context scheduler;
std::vector<std::unique_ptr<Thread>> threads;
Thread* current;
const std::function<void()>* body;
uint64_t lane_values[kLanes];
std::minstd_rand random_bits;
int num_multiprocessors = 3;
std::string removed_barrier;
bool partial_mask = false;
std::map<const char*, int64_t> stops;  // of whole warps, at each site

// noipa keeps the compiler from assuming what these leave alone.
[[gnu::noipa]] void jump(Context& to) { __builtin_longjmp(to.registers, 1); }

[[gnu::noipa]] void transfer(Context& from, Context& to) {
  if (__builtin_setjmp(from.registers) == 0) jump(to);
}

void thread_main() {
  for (;;) {
    wait(kExit, "the end of the kernel", 0);
    (*body)();
  }
}

[[gnu::noipa]] void add_thread() {
  current = threads.emplace_back(new Thread).get();
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  // Stacks that all ended at one offset would share a few cache sets.
  start.uc_stack.ss_size = kStackBytes - threads.size() % 61 * 192;
  makecontext(&start, thread_main, 0);
  if (__builtin_setjmp(scheduler.registers) == 0) setcontext(&start);
}

// Runs each of `size` members, in a random order, and returns where they all stopped.
template <class Run>
Stop run_all(unsigned size, Run run) {
  uint16_t order[kMaxThreads];
  for (unsigned i = 0; i < size; ++i) {
    order[i] = i;
    std::swap(order[i], order[uint64_t(random_bits()) * (i + 1) >> 31]);
  }
  const Stop first = run(order[0]);
  for (unsigned i = 1; i < size; ++i) {
    const Stop stop = run(order[i]);
    if (stop.site != first.site) {
      throw std::runtime_error(std::string("Threads diverge: some wait at ") + first.site +
                               ", others at " + stop.site);
    }
  }
  return first;
}

Stop run_warp(unsigned warp) {
  const auto* lanes = &threads[blockIdx.x * blockDim.x + warp * kLanes];
  for (;;) {
    const Stop stop = run_all(kLanes, [&](unsigned lane) {
      threadIdx.x = warp * kLanes + lane;
      current = lanes[lane].get();
      transfer(scheduler, current->context);
      return current->stop;
    });
    ++stops[stop.site];
    if (stop.scope > kWarpBarrier) return stop;
    for (unsigned lane = 0; lane < kLanes; ++lane) lane_values[lane] = lanes[lane]->value;
  }
}

Stop run_block(unsigned block) {
  blockIdx.x = block;
  for (;;) {
    const Stop stop = run_all(blockDim.x / kLanes, run_warp);
    if (stop.scope > kBlockBarrier) return stop;
  }
}

bool ends_with(std::string_view site, std::string_view end) {
  return site.size() >= end.size() && site.substr(site.size() - end.size()) == end;
}

}  // namespace

const uint64_t* wait(Scope scope, const char* site, uint64_t value) {
  if (!removed_barrier.empty() && ends_with(site, removed_barrier)) return nullptr;
  current->stop = {scope, site};
  current->value = value;
  transfer(current->context, scheduler);
  return lane_values;
}

void check_full(unsigned mask) { partial_mask |= mask != 0xffffffffu; }

unsigned ballot(const uint64_t* votes) {
  unsigned bits = 0;
  for (unsigned lane = 0; lane < kLanes; ++lane) bits |= unsigned(votes[lane] != 0) << lane;
  return bits;
}

int multiprocessors() { return num_multiprocessors; }

bool run(bool cooperative, int blocks, int block_size, const std::function<void()>& thread) {
  if (blocks < 1 || blocks > (cooperative ? num_multiprocessors : int(kMaxThreads)) ||
      block_size < 1 || block_size > int(kMaxThreads) || block_size % kLanes != 0) {
    throw std::runtime_error("A launch has an invalid size");
  }
  if (cooperative && blocks > emulated_share) {
    ++emulated_refusals;
    return false;
  }
  while (threads.size() < size_t(blocks) * block_size) add_thread();
  gridDim.x = blocks, blockDim.x = block_size, body = &thread, partial_mask = false;
  ++emulated_launches;
  try {
    while (run_all(blocks, run_block).scope != kExit) {
      if (!cooperative) throw std::runtime_error("sync_grid() needs a cooperative launch");
    }
  } catch (...) {
    threads.clear();  // some are in the middle of the kernel
    throw;
  }
  if (partial_mask) throw std::runtime_error("A warp operation leaves out some lanes");
  return true;
}

}  // namespace emulation

// `removed` is a barrier's "file:line", or empty.
extern "C" [[gnu::visibility("default")]] void configure_emulation(int seed, int multiprocessors,
                                                                   const char* removed) {
  emulation::random_bits.seed(seed + 1);
  emulation::num_multiprocessors = multiprocessors;
  emulation::removed_barrier = removed;
  emulation::stops.clear();
}

// How often a warp has stopped at a "file:line" since then. With an empty one: anywhere.
extern "C" [[gnu::visibility("default")]] int emulated_stops(const char* place) {
  int64_t total = 0;
  for (const auto& [site, count] : emulation::stops) {
    if (emulation::ends_with(site, place)) total += count;
  }
  return int(total);
}

// What an op's binding includes. It checks the arguments, allocates the results, calls a kernel,
// and ends in ASAP_OP.
//
// Only binding/ sees torch. As torch's headers are slow to compile, each library has one source,
// cpu.cpp or cuda.cpp, and the build puts the ops' files in front of it: any_device/ for both
// libraries, and cpu_only/ for the first.
#pragma once

#include <torch/library.h>

#include <string>
#include <vector>

#include "binding/arguments.h"
#include "binding/devices.h"

namespace asap {
namespace {

struct Op {
  const char *name, *schema;
  torch::CppFunction (*function)();
};

std::vector<Op> ops;

#define ASAP_OP(name, function, schema)             \
  [[maybe_unused]] const auto name##_op = ops.insert( \
      ops.end(), Op{#name, schema, [] { return torch::CppFunction(TORCH_FN(function)); }});

void define_ops(torch::Library& library) {
  for (const Op& op : ops) library.def((std::string(op.name) + op.schema).c_str());
}

void implement_ops(torch::Library& library) {
  for (const Op& op : ops) library.impl(op.name, op.function());
}

// Results carry no gradient.
void skip_autograd(torch::Library& library) {
  for (const Op& op : ops) library.impl(op.name, torch::CppFunction::makeFallthrough());
}

}  // namespace
}  // namespace asap

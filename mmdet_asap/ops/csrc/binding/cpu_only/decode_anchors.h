// See ops/decoding.py.
#pragma once

#include "binding/op.h"

namespace asap {
namespace {

std::tuple<Tensor, Tensor> decode_anchors(TensorList deltas, TensorList tables, int64_t image,
                                          const Tensor& indices, IntArrayRef counts,
                                          int64_t classes, Floats frame, Floats coder,
                                          double min_size) {
  TORCH_CHECK_VALUE(tables.size() == deltas.size() && counts.size() == deltas.size(), "Got ",
                    deltas.size(), " box maps: pass a table and a count for each.");
  TORCH_CHECK_VALUE(classes > 0, "classes is ", classes, ": set it above 0.");
  Arguments arguments(indices);
  int64_t left = indices.numel();
  const Tensor boxes = arguments.empty({left, 4}, at::kFloat);
  const Tensor labels = arguments.empty({left}, at::kLong);
  cpu::DecodeProblem problem;
  problem.classes = checked_size(classes), problem.min_size = least_size(min_size);
  problem.coder = make_coder(coder), problem.frame = make_frame(frame);
  problem.indices = arguments.dense<int64_t>(indices, at::kLong);
  problem.boxes = static_cast<Box*>(boxes.data_ptr()), problem.labels = labels.data_ptr<int64_t>();
  for (size_t i = 0; i < deltas.size(); ++i) {
    const int64_t batch = deltas[i].dim() ? deltas[i].size(0) : 0, size = problem.size = counts[i];
    TORCH_CHECK_VALUE(image >= 0 && image < batch, "The box maps have no image ", image, ".");
    problem.image = checked_size(image);
    problem.deltas = arguments.maps(deltas[i], batch);
    problem.lattice = arguments.lattice(tables[i]);
    TORCH_CHECK_VALUE(problem.deltas.channels == 4 * problem.lattice.templates, "A box map has ",
                      problem.deltas.channels, " channels for ", problem.lattice.templates,
                      " anchors a cell: match the anchor generator to the head.");
    const uint64_t scores = checked_size(problem.deltas.size() / 4 * classes);
    const auto is_score = [=](uint64_t index) { return index < scores; };
    TORCH_CHECK_VALUE(size >= 0 && size <= left &&
                          std::all_of(problem.indices, problem.indices + size, is_score),
                      "The indices do not fit level ", i, ": pass those that select() gave.");
    cpu::decode_anchors(problem);
    problem.indices += size, problem.boxes += size, problem.labels += size, left -= size;
  }
  TORCH_CHECK_VALUE(left == 0, left, " indices are on no level: pass the counts of select().");
  return {boxes, labels};
}

ASAP_OP(decode_anchors, decode_anchors,
        "(Tensor[] deltas, Tensor[] tables, int image, Tensor indices, int[] counts, int classes, "
        "float[] frame, float[] coder, float min_size) -> (Tensor, Tensor)")

}  // namespace
}  // namespace asap

#include "cpu/experts.h"

#include <numeric>

namespace blockscale::cpu {

QuantizedMatrix view_of(const QuantizedMatrix& q, const Group& group) {
  return with_encoding(q.format, [&]<class E>(E) { return q.of_group<E>(group); });
}

void for_each_group(const Groups& groups, const std::function<void(const Group&)>& function) {
  int packed_tile = 0;
  for (int matrix = 0; matrix < groups.count; ++matrix) {
    const Extent extent = groups.extent(matrix);
    function(groups.group(matrix, extent, packed_tile));
    packed_tile += ceil_div(extent.count, kScaleTileRows);
  }
}

std::vector<Problem> dense_parts(const Problem& problem) {
  if (!problem.groups.exist()) return {problem};
  const Shape out = problem.output.out.shape;
  std::vector<Problem> parts;
  for_each_group(problem.groups, [&](const Group& group) {
    const Range matrix{group.matrix, 1};
    const Range rows = group.is_along_k ? Range{0, out.rows} : Range{group.extent.first, group.extent.count};
    if (rows.count == 0) return;
    Problem& part = parts.emplace_back();
    part.is_batch_invariant = problem.is_batch_invariant;
    part.output = problem.output.slice(matrix, rows, {0, out.cols});
    if (problem.fused) {
      const Floats& x = part.fused.emplace(view_of(*problem.fused, group));
      part.x = Matrix{nullptr, x.x.dtype, x.shape(), {}};
    } else {
      std::visit([&](const auto& x) { part.x = view_of(x, group); }, problem.x);
    }
    if (group.is_along_k) {
      part.w = view_of(std::get<QuantizedMatrix>(problem.w), group);
    } else {
      std::visit([&](const auto& w) { part.w = w.slice(matrix, {0, out.cols}); }, problem.w);
    }
  });
  return parts;
}

void sort_pairs(const Routing& routing) {
  const auto expert_of = [&](int pair) {
    const int id = routing.id(pair / routing.top_k(), pair % routing.top_k());
    return id < routing.experts ? id : -1;
  };
  std::vector<int32_t> next(routing.experts + 1);
  for (int pair = 0; pair < routing.pairs(); ++pair) {
    if (expert_of(pair) >= 0) ++next[expert_of(pair)];
  }
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
  std::ranges::copy(next, routing.offsets);
  for (int pair = 0; pair < routing.pairs(); ++pair) {
    const int row = routing.positions[pair] = expert_of(pair) >= 0 ? next[expert_of(pair)]++ : -1;
    if (row >= 0) routing.sources[row] = pair / routing.top_k();
  }
}

}  // namespace blockscale::cpu

// From the sums of one row to the output, a run of adjacent columns at a time.
#pragma once

#include <cmath>

#include "core/problem.h"

namespace blockscale::gpu {

class RowWriter {
 public:
  static constexpr int kLongestRun = 8;

  /// Whether each row is made of whole aligned runs.
  static bool can_write(const Matrix& out) { return out.has_aligned_rows(16) && out.shape.cols % kLongestRun == 0; }

  /// Writes row `row` of a group, and nothing if the group has no such row. `output` has no traced epilogue.
  BLOCKSCALE_HD RowWriter(const Output& output, int matrix, Extent group, int row) : output_(output), matrix_(matrix) {
    if (row >= group.count) return;
    const Factor& columns = output.column_scale;
    cols_ = static_cast<int>(output.out.shape.cols);
    first_ = output.out.address(matrix, group.first + row, 0);
    scale_ = output.alpha.at(matrix, 0) * output.row_scale.at(matrix, group.first + row) *
             (columns.varies_by_row() ? 1 : columns.at(matrix, 0));
  }

  /// `col` is a multiple of `Run`. A run that starts past the last column is dropped, and any other is written whole.
  template <int Run>
  BLOCKSCALE_HD void write(int col, const float (&sums)[Run]) const {
    static_assert(Run % 2 == 0 && kLongestRun % Run == 0);
    if (col >= cols_) return;
    float scales[Run];
    float values[Run];
    for_each_index<Run>([&](int i) { scales[i] = scale_, values[i] = 0; });
    if (output_.column_scale.varies_by_row())
      for_each_index<Run>([&](int i) { scales[i] *= output_.column_scale.at(matrix_, col + i); });
    if (output_.bias.data != nullptr)
      for_each_index<Run>([&](int i) { values[i] = output_.bias.load(matrix_, 0, col + i); });
    for_each_index<Run>([&](int i) { values[i] = fmaf(sums[i], scales[i], values[i]); });

    if (output_.out.dtype == DType::kFloat32)
      return store<Run>(first_ + int64_t{col} * 4, [&](int i) { return bits_as<uint32_t>(values[i]); });
    const bool is_bf16 = output_.out.dtype == DType::kBFloat16;
    store<Run / 2>(first_ + int64_t{col} * 2, [&](int i) {
      return is_bf16 ? BFloat16::encode_word(values + 2 * i) : Float16::encode_word(values + 2 * i);
    });
  }

 private:
  template <int Count>
  struct alignas(std::min(Count * 4, 16)) Vector {
    uint32_t word[Count];
  };

  template <int Count, class Function>
  BLOCKSCALE_HD static void store(char* to, Function word) {
    Vector<Count> vector;
    for_each_index<Count>([&](int i) { vector.word[i] = word(i); });
    *reinterpret_cast<Vector<Count>*>(to) = vector;
  }

  const Output& output_;
  int matrix_;
  int cols_ = 0;
  char* first_ = nullptr;
  float scale_ = 0;
};

}  // namespace blockscale::gpu

// The outer loops of every multiplication.
//
// The rows of x are cut into slabs, and as many slabs as the packing buffer holds make a wave. The threads pack a
// wave's x, and then share out its tiles. Each output is summed by one task, so its bits do not depend on the threads.
#include "cpu/multiply.h"

#include "cpu/doubt.h"
#include "cpu/threads.h"

namespace blockscale::cpu {
namespace {

/// A tile's sums then take 128 KB of the second cache, and decoding w about 1% of the time.
constexpr int64_t kSlabRows = 512;
constexpr int64_t kWaveBytes = int64_t{12} << 20;
constexpr size_t kWaveSlabs = 1024;
constexpr int64_t kRowsToPack = 4;  ///< in one task

/// How the rows of a problem's x are packed and multiplied.
struct Method {
  const Multiplier* multiplier = nullptr;  ///< null for the reference
  int blocks = 0;                          ///< scales that a chunk of x keeps apart from its values
  int64_t value_bytes = 0;                 ///< of a row
  int64_t scale_bytes = 0;

  static Method of(const Problem& problem, const Kernels* kernels) {
    if (kernels == nullptr) return {};
    const auto is_fp4 = [](Format format) { return info(format).codes_per_byte == 2; };
    const std::optional<Format> x_format = problem.x_format();
    const bool streams = problem.output.out.shape.rows <= kStreamTokens && !problem.is_batch_invariant;
    const bool fits_bf16 = x_format || std::get<Matrix>(problem.x).dtype == DType::kBFloat16;
    Method method{kernels->fp32, x_format && info(*x_format).is_blockwise() ? 1 : 0};
    if (kernels->int8 != nullptr && x_format && is_fp4(*x_format) && is_fp4(problem.format()) && !streams) {
      method = {kernels->int8, kAtomCols / std::min(info(*x_format).block_cols, info(problem.format()).block_cols)};
    } else if (kernels->bf16 != nullptr && fits_bf16 && (kernels->streams_bf16 || !streams)) {
      method.multiplier = kernels->bf16;
    }
    const int64_t chunks = ceil_div(problem.w_shape().cols, kAtomCols);
    method.value_bytes = chunks * kAtomCols * method.multiplier->value_bytes;
    method.scale_bytes = chunks * method.blocks * int64_t{sizeof(float)};
    return method.bytes(1) <= kWaveBytes ? method : Method{};
  }

  int64_t bytes(int64_t rows) const { return round_up(rows * (value_bytes + scale_bytes + 1), Scratch::kAlignment); }
};

/// The `index`th of `parts` nearly equal parts of `count`.
Range part_of(int64_t count, int64_t parts, int64_t index) {
  const int64_t first = count * index / parts;
  return {first, count * (index + 1) / parts - first};
}

/// Rows of one matrix of x.
struct Slab {
  const Problem* problem;
  Method method;
  int64_t batch;
  Range rows;
  PackedRows packed{};
  int64_t row_parts = 1;  ///< tasks that share a tile's columns

  int64_t column_tiles() const { return ceil_div(problem->output.out.shape.cols, kTileCols); }
  /// With an ending, a task takes a whole block of any format.
  int64_t column_tasks() const {
    const Ending* ending = problem->output.ending;
    return ending != nullptr ? ceil_div(ending->out.shape.cols, kAtomCols) : column_tiles();
  }

  void place(std::byte* memory) {
    std::byte* scales = memory + rows.count * method.value_bytes;
    packed = {rows.count, memory, method.blocks > 0 ? reinterpret_cast<float*>(scales) : nullptr,
              std::max(method.blocks, 1), reinterpret_cast<uint8_t*>(scales + rows.count * method.scale_bytes)};
  }

  void pack(int64_t task) const {
    const int64_t matrix = problem->x_shape().batch == 1 ? 0 : batch;
    for (int64_t token = task * kRowsToPack; token < std::min((task + 1) * kRowsToPack, rows.count); ++token) {
      method.multiplier->pack(*problem, {matrix, rows.first + token, 0}, packed, token);
    }
  }

  void multiply(int64_t task, const Kernels* kernels) const {
    const Range tokens = part_of(rows.count, row_parts, task / column_tasks());
    const int64_t column = task % column_tasks();
    if (problem->output.has_epilogue()) return multiply_and_end(tokens, column * kAtomCols, kernels);
    const Range own{rows.first + tokens.first, tokens.count};
    multiply_tile(tokens, column * kTileCols,
                  problem->output.out.slice({batch, 1}, own, {column * kTileCols, kTileCols}), kernels);
  }

  void multiply_and_end(Range tokens, int64_t first_col, const Kernels* kernels) const {
    // The up columns need not start a tile.
    constexpr int kPitch = 2 * kAtomCols + kTileCols;
    const Output& output = problem->output;
    const int64_t width = output.ending->out.shape.cols;
    const Range cols{first_col, std::min<int64_t>(kAtomCols, width - first_col)};
    const Ending ending = output.ending->slice({output.origin.batch + batch, 1},
                                               {output.origin.row + rows.first + tokens.first, tokens.count}, cols);
    thread_local Scratch scratch;
    auto* outputs = reinterpret_cast<float*>(scratch.reserve(tokens.count * kPitch * sizeof(float)));
    std::fill_n(outputs, tokens.count * kPitch, 0.0F);
    const auto compute = [&](int64_t first, float* to) {
      const int64_t skipped = first % kTileCols;
      for (int64_t col = 0; col < skipped + cols.count; col += kTileCols) {
        const Matrix tile = Matrix::scratch(to + col, DType::kFloat32, {1, tokens.count, kTileCols}, kPitch);
        multiply_tile(tokens, first - skipped + col, tile, kernels);
      }
      return to + skipped;
    };
    float* first = compute(first_col, outputs);
    float* last = ending.is_gated ? compute(width + first_col, outputs + kAtomCols) : first;
    const Converters& converters = *(kernels != nullptr ? kernels : &kPortable)->converters;
    for (int64_t row = 0; row < tokens.count; ++row)
      converters.end(ending, row, first + row * kPitch, last + row * kPitch);
  }

  void multiply_tile(Range tokens, int64_t first_col, const Matrix& out, const Kernels* kernels) const {
    const Range cols{first_col, std::min<int64_t>(kTileCols, problem->output.out.shape.cols - first_col)};
    const Region region{batch, {rows.first + tokens.first, tokens.count}, cols, out};
    if (method.multiplier == nullptr) {
      return refer(region, [](int) { return true; }, [](int, int) { return true; });
    }

    thread_local Scratch scratch;
    auto* sums = reinterpret_cast<float*>(scratch.reserve(2 * tokens.count * kTileCols * sizeof(float)));
    uint8_t doubts[kTileCols] = {};
    const Shape w = problem->w_shape();
    method.multiplier->multiply({&problem->w, w.batch == 1 ? 0 : batch, cols, packed, tokens, sums,
                                 sums + tokens.count * kTileCols, doubts, problem->is_batch_invariant});
    kernels->converters->finish(problem->output, region, sums);

    const uint8_t* x_doubts = packed.doubts + tokens.first;
    const bool doubts_w = std::any_of(doubts, doubts + cols.count, [](uint8_t flags) { return flags != 0; });
    refer(
        region, [&](int row) { return doubts_w || x_doubts[row] != 0; },
        [&](int row, int col) {
          return !is_trusted(sums[row * kTileCols + col], w.cols, x_doubts[row] | doubts[col]);
        });
  }

  /// Has the reference write the outputs that `needs(row, col)`, of the rows that `may_need(row)`.
  template <class MayNeed, class Needs>
  void refer(const Region& region, MayNeed may_need, Needs needs) const {
    std::vector<Place> places;
    for (int row = 0; row < region.rows.count; ++row) {
      if (!may_need(row)) continue;
      for (int col = 0; col < region.cols.count; ++col) {
        if (needs(row, col)) places.push_back({row, col});
      }
    }
    if (!places.empty()) reference_linear(*problem, region, places);
  }
};

void run_wave(std::vector<Slab>& slabs, int64_t bytes, const Kernels* kernels) {
  thread_local Scratch scratch;
  std::byte* memory = scratch.reserve(bytes + sizeof(float) * kMostGroupTokens * kAtomCols);
  double packing_time = 0;
  double multiplying_time = 0;
  int64_t tile_rows = 0;
  for (Slab& slab : slabs) {
    slab.place(memory);
    memory += slab.method.bytes(slab.rows.count);
    const auto depth = static_cast<double>(slab.problem->w_shape().cols + kAtomCols);
    packing_time += depth * static_cast<double>(slab.rows.count) / 4;
    multiplying_time += depth * static_cast<double>(slab.column_tiles() * (slab.rows.count + 4)) / 2;
    tile_rows += slab.column_tiles() * slab.rows.count;
  }
  for_each_task(
      slabs, threads_for(packing_time),
      [](const Slab& slab) { return slab.method.multiplier != nullptr ? ceil_div(slab.rows.count, kRowsToPack) : 0; },
      [](const Slab& slab, int64_t task) { slab.pack(task); });

  // Tiles are cut along x until each thread has several, but not so far that decoding w again dominates.
  const int threads = threads_for(multiplying_time);
  const int64_t task_rows = std::max<int64_t>(tile_rows / (threads == 1 ? 1 : 8 * threads), 48);
  for (Slab& slab : slabs) slab.row_parts = ceil_div(slab.rows.count, task_rows);
  for_each_task(
      slabs, threads, [](const Slab& slab) { return slab.row_parts * slab.column_tasks(); },
      [&](const Slab& slab, int64_t task) { slab.multiply(task, kernels); });
}

}  // namespace

void multiply(std::span<const Problem> problems, const Kernels* kernels) {
  std::vector<Slab> wave;
  int64_t wave_bytes = 0;
  for (const Problem& problem : problems) {
    const Shape shape = problem.output.out.shape;
    if (shape.empty()) continue;
    const Method method = Method::of(problem, kernels);
    const int64_t slabs = ceil_div(shape.rows, std::min(kSlabRows, kWaveBytes / method.bytes(1)));
    for (int64_t i = 0; i < shape.batch * slabs; ++i) {
      const Slab slab{&problem, method, i / slabs, part_of(shape.rows, slabs, i % slabs)};
      if (wave_bytes + method.bytes(slab.rows.count) > kWaveBytes || wave.size() == kWaveSlabs) {
        run_wave(wave, wave_bytes, kernels);
        wave.clear();
        wave_bytes = 0;
      }
      wave.push_back(slab);
      wave_bytes += method.bytes(slab.rows.count);
    }
  }
  run_wave(wave, wave_bytes, kernels);
}

}  // namespace blockscale::cpu

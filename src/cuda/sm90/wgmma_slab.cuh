// How a warp of the wgmma kernel finishes sums that are all its own: through a stage that it is lent, or for
// fp32 directly.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/sm90/wgmma_block.cuh"

namespace blockscale::gpu {

/// Applies `pair` with the scale of each token, and in a swapped tile its bias.
template <class Config, int Tokens = Config::kTokens>
__device__ __forceinline__ void apply_tokens(float (&sums)[Tokens / 2], const Column (&pair)[2], const Output& output,
                                             Tile tile, int gate_tokens) {
  const Matrix& bias = output.bias;
  constexpr int kLoads = ceil_div(Tokens, 32);
  const int lane = threadIdx.x % 32;
  const auto token = [&](int i) {
    const int first = gate_tokens == 0
                          ? tile.first_token + 32 * i
                          : tile.first_token / 2 + 32 * i % (Tokens / 2) + 32 * i / (Tokens / 2) * gate_tokens;
    return min(first + lane, token_end<Config>(output, tile) - 1);
  };
  Column tokens[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i)
    tokens[i] = {output.scales_each_row() ? output.row_scale.at(tile.batch, token(i)) : 1, kNoBias};
  if (Config::kRagged != Ragged::kTokens && output.has_row_bias()) {
    with_float_type(bias.dtype, [&]<class T>(T) {
      using Bits = std::conditional_t<T::kBits == 32, uint32_t, uint16_t>;
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        tokens[i].bias = T::decode(static_cast<const Bits*>(bias.data)[bias.strides.offset(tile.batch, token(i), 0)]);
    });
  }
#pragma unroll
  for (int i = 0; i < Tokens / 4; ++i) {
    const int from = i / 2 % 4 * 8 + lane % 4 * 2 + i % 2;
    const Column own{__shfl_sync(~0U, tokens[i / 8].scale, from), __shfl_sync(~0U, tokens[i / 8].bias, from)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float& sum = sums[i / 2 * 4 + 2 * half + i % 2];
      sum = pair[half].apply(sum, own);
    }
  }
}

template <class Config>
__device__ __forceinline__ void apply_columns(float (&sums)[Config::kSums], const Column (&pair)[2],
                                              const WgmmaParams& params, Tile tile, int gate_tokens = 0) {
  if (params.applies_tokens) [[unlikely]]
    return apply_tokens<Config>(sums, pair, params.output, tile, gate_tokens);
#pragma unroll
  for (int i = 0; i < Config::kSums; ++i) sums[i] = pair[i / 2 % 2].apply(sums[i]);
}

/// A warp's part of its group's slab of 16-bit outputs, which is swizzled for TMA. The slab is a row of 64 columns for
/// each token or, `by_columns`, boxes with a row of some tokens for each column.
template <class T, class Config>
class Slab {
 public:
  __device__ Slab(uint8_t* slab, int warp, bool by_columns) : slab_(slab), by_columns_(kBoxBytes > 0 && by_columns) {
    // One stmatrix takes four 8x8 blocks: the top and bottom rows of two groups of 8 tokens.
    const int lane = threadIdx.x % 32;
    const int half = warp % 4 * 2 + lane / 8 % 2;
    row_cell_ = (lane / 16 * 8 + lane % 8) * 128 + (half ^ lane % 8) * 16;
    column_cell_ = (half * 8 + lane % 8) * kBoxBytes + (lane / 16 ^ lane % 8 * kBoxBytes / 128) * 16;
  }

  /// Adds what the slab holds.
  __device__ __forceinline__ void add_to(float (&sums)[Config::kSums]) const {
#pragma unroll
    for (int i = 0; i < Config::kTokens / 16; ++i) {
      uint32_t words[4];
      if (by_columns_) cute::SM75_U32x4_LDSM_N::copy(column_cell(i), words[0], words[1], words[2], words[3]);
      if (!by_columns_) cute::SM75_U16x8_LDSM_T::copy(row_cell(i), words[0], words[1], words[2], words[3]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float pair[2];
        T::decode_word(words[j], pair);
        sums[8 * i + 2 * j] += pair[0];
        sums[8 * i + 2 * j + 1] += pair[1];
      }
    }
  }

  __device__ __forceinline__ void write(const float (&sums)[Config::kSums]) const {
#pragma unroll
    for (int i = 0; i < Config::kTokens / 16; ++i) {
      uint32_t blocks[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) blocks[j] = narrow_pair<T>(sums[8 * i + 2 * j], sums[8 * i + 2 * j + 1]);
      if (by_columns_) cute::SM90_U32x4_STSM_N::copy(blocks[0], blocks[1], blocks[2], blocks[3], column_cell(i));
      if (!by_columns_) cute::SM90_U16x8_STSM_T::copy(blocks[0], blocks[1], blocks[2], blocks[3], row_cell(i));
    }
    cute::tma_store_fence();
    __syncwarp();
  }

 private:
  static constexpr int kBoxBytes = Config::kRagged == Ragged::kTokens ? 0 : 2 * Config::kShape.column_box_tokens();

  /// For the `i`th 16 tokens.
  __device__ cute::uint128_t& row_cell(int i) const {
    return *reinterpret_cast<cute::uint128_t*>(slab_ + row_cell_ + i * 16 * 128);
  }
  __device__ cute::uint128_t& column_cell(int i) const {
    constexpr int kBytes = std::max(kBoxBytes, 1);
    return *reinterpret_cast<cute::uint128_t*>(slab_ + 32 * i / kBytes * kBytes * kGroupRows +
                                               (column_cell_ ^ 32 * i % kBytes));
  }

  uint8_t* slab_;
  bool by_columns_;
  int row_cell_;
  int column_cell_;
};

/// Writes a warp's finished fp32 outputs, from column `n` on. Eight lanes fill a sector.
template <class Config>
__device__ __forceinline__ void write_floats(const float (&sums)[Config::kSums], const Output& output, Tile tile,
                                             int n) {
  const Matrix& out = output.out;
  const int token = tile.first_token + threadIdx.x % 4 * 2;
  n += threadIdx.x % 32 / 4;
  const int tokens = token_end<Config>(output, tile) - token;
  const int ends[2] = {n < out.shape.cols ? tokens : 0, n + 8 < out.shape.cols ? tokens : 0};
  float* to = static_cast<float*>(out.data) + out.strides.offset(tile.batch, token, n);
#pragma unroll
  for (int first = 0; first < Config::kTokens; first += 8, to += 8 * out.strides.row) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i % 2 < ends[i / 2]) to[i % 2 * out.strides.row + i / 2 * 8 * out.strides.col] = sums[first / 2 + i];
    }
  }
  __syncwarp();  // The next tile overwrites the warp's columns.
}

/// Run by a warpgroup, whose slab has 32 gate and 32 up columns from column `n` on. Writes their activations.
__device__ __forceinline__ void gate_slab(const uint8_t* slab, const GroupedWgmmaParams& params, Tile tile, int n) {
  const Matrix& out = params.output.out;
  const int cell = threadIdx.x % 4;
  // The two tokens of each eight lanes are four apart, so that their cells are in different banks.
  const int quad = threadIdx.x % kGroupThreads / 4;
  int token = (quad & -8) | (quad & 1) << 2 | (quad >> 1 & 3);
  auto* to =
      static_cast<uint16_t*>(out.data) + out.strides.offset(tile.batch, tile.first_token + token, 0) + n + 8 * cell;
  const int end = n < params.gate_rows ? tile.count : 0;
#pragma unroll 1
  for (; token < end; token += 32, to += 32 * out.strides.row) {
    const Words gate = load_as<Words>(slab + token * 128 + (cell ^ token % 8) * 16);
    Words up = load_as<Words>(slab + token * 128 + (cell + 4 ^ token % 8) * 16);
    gate_words(params.gating, out.dtype, gate.word, up.word);
    *reinterpret_cast<Words*>(to) = up;
  }
  __syncwarp();
}

}  // namespace blockscale::gpu

// The loop nest of one tile: strips of w, then chunks of K, then tokens.
#pragma once

#include "cpu/simd/pack.h"
#include "cpu/simd/panel.h"

namespace blockscale::cpu {

template <class Math, class E>
class TileLoop {
 public:
  explicit TileLoop(const Tile& tile)
      : tile_(tile),
        chunks_(ceil_div(std::visit([](const auto& w) { return w.shape.cols; }, *tile.w), kAtomCols)),
        strips_(static_cast<int>(ceil_div(tile.cols.count, kStripRows))),
        tokens_(static_cast<int>(tile.tokens.count)) {}

  void run() {
    std::fill_n(tile_.sums, tokens_ * kTileCols, 0.0F);
    if (chunks_ == 0) return;
    if (chunks_ > kChunksInSum) std::fill_n(tile_.carried, tokens_ * kTileCols, 0.0F);
    choose_loop();
    if (chunks_ <= kChunksInSum) return;
    for (int i = 0; i < tokens_ * kTileCols; ++i) tile_.sums[i] += tile_.carried[i];
  }

 private:
  using Isa = Math::Isa;
  static constexpr int kLanes = Isa::kLanes;
  /// A sum is set aside after this many chunks, so that none has more than about 2^10 roundings.
  static constexpr int kChunksInSum = 128;

  void choose_loop() {
    constexpr int kBlocks = kAtomCols / E::kBlock;
    if constexpr (Math::kIsInteger) {
      tile_.x.blocks > kBlocks ? through_panels<kAtomCols / Nvfp4::kBlock>() : through_panels<kBlocks>();
    } else if (tile_.is_batch_invariant) {
      through_panels<1>();
    } else {
      // One strip of an N-major weight is only a quarter of each cache line.
      const auto* q = std::get_if<QuantizedMatrix>(tile_.w);
      if (tokens_ <= kStreamTokens && (q == nullptr || q->code_strides.row != 1)) return stream<kStreamTokens>();
      if constexpr (requires { Isa::kBlockPanel; }) {
        // Folding a scale into pairs of bf16 costs as much as scaling the sums of this many tokens.
        if (tile_.x.tokens < E::kBlock * 2 && tile_.x.scales == nullptr) return through_panels<kBlocks>();
      }
      through_panels<1>();
    }
  }

  /// One strip at a time, so that memory is read in order.
  template <int Tokens>
  void stream() {
    if constexpr (Tokens > 1) {
      if (tokens_ < Tokens) return stream<Tokens - 1>();
    }
    StripReader<Isa, E> reader;
    for (int col = 0; col < tile_.cols.count; col += kStripRows) {
      reader.start(*tile_.w, tile_.batch, tile_.cols.first + col);
      const NextRows<Isa, E> next(*tile_.w, tile_.batch, {tile_.cols.first + col + kStripRows, kStripRows},
                                  RowWords<E>::kCodes * kStripRows / kLanes);
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        const Lookahead<Isa> ahead = next.start(chunk);
        stream_atom<Math, E, Tokens>(reader.atom(chunk), token_chunk(chunk, 0, col), tile_.doubts + col, ahead);
        carry(chunk, col, kStripRows);
      }
    }
  }

  template <int Runs>
  void through_panels() {
    using P = Panel<Math, Runs>;
    std::conditional_t<HasMatrices<Isa>, MatrixPanel<Math>, P> panel;
    StripReader<Isa, E> readers[kTileCols / kStripRows];
    for (int i = 0; i < strips_; ++i) readers[i].start(*tile_.w, tile_.batch, tile_.cols.first + i * kStripRows);
    const int groups = ceil_div(tokens_, P::kTokens);
    const NextRows<Isa, E> next(*tile_.w, tile_.batch, {tile_.cols.first + kTileCols, kTileCols},
                                groups * P::kChunkSteps * (kTileCols / P::kCols));

    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      Lookahead<Isa> ahead = next.start(chunk);
      AtomView atom{};
      for (int first_col = 0; first_col < tile_.cols.count; first_col += P::kCols) {
        for (int vector = 0, col = first_col; vector < P::kVectors; ++vector, col += kLanes) {
          if (col >= strips_ * kStripRows) {
            panel.clear(vector);
            continue;
          }
          if (col % kStripRows == 0) atom = readers[col / kStripRows].atom(chunk);
          panel.template decode<E>(vector, atom, col % kStripRows, tile_.doubts + col);
        }
        // Groups of nearly one size, because a small one cannot hide the latency of a step.
        const int size = tokens_ / groups;
        const int larger_groups = tokens_ % groups;
        for (int group = 0, token = 0; group < groups; ++group) {
          const int count = group < larger_groups ? size + 1 : size;
          panel.multiply(count, token_chunk(chunk, token, first_col), ahead);
          token += count;
        }
      }
      carry(chunk, 0, kTileCols);
    }
  }

  BLOCKSCALE_INLINE TokenChunk token_chunk(int64_t chunk, int token, int col) const {
    const PackedRows& x = tile_.x;
    const int64_t slot = chunk * x.tokens + tile_.tokens.first + token;
    return {x.values + slot * kAtomCols * sizeof(typename Math::Value),
            x.scales != nullptr ? x.scales + slot * x.blocks : nullptr, tile_.sums + token * kTileCols + col};
  }

  BLOCKSCALE_INLINE void carry(int64_t chunk, int first_col, int cols) const {
    if ((chunk + 1) % kChunksInSum != 0 || chunk + 1 == chunks_) return;
    for (int i = first_col; i < tokens_ * kTileCols; i += kTileCols) {
      for (int j = i; j < i + cols; ++j) tile_.carried[j] += std::exchange(tile_.sums[j], 0.0F);
    }
  }

  const Tile tile_;
  const int64_t chunks_;
  const int strips_;
  const int tokens_;
};

template <class Math>
void multiply_tile(const Tile& tile) {
  with_encoding(std::visit([](const auto& w) { return w.format; }, *tile.w), [&]<class E>(E) {
    if constexpr (!Math::kIsInteger || E::kBits == 4) TileLoop<Math, E>(tile).run();
  });
}

template <class Math>
constexpr Multiplier kMultiplierFor{sizeof(typename Math::Value), pack_row<Math>, multiply_tile<Math>};

}  // namespace blockscale::cpu

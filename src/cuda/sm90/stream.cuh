// Weight streaming, for up to 16 tokens: mma.sync with the weights as the row operand.
//
// A block owns whole strips, so nothing is reduced between blocks, and takes them a pass of several at a time. Its
// warps split K: warp v takes chunks v, v + kWarps and so on. For each it loads x into registers once and runs through
// the strips of the pass. Every warp fills its own ring of atoms, and adds each atom's sums to its own fp32 totals in
// shared memory. The warps meet only at the end of a pass, where one thread for each output adds their totals in order.
//
// A block takes half an SM, so that the next call can fill its rings while this one ends.
//
// Shared memory: barriers | the warps' rings | the warps' totals, as [strip][token pair][g] of float4.
#pragma once

#include "cuda/epilogue.cuh"
#include "cuda/kernels.h"
#include "cuda/sm90/stream_sources.cuh"

namespace blockscale::gpu {

template <class Encoding, class XType, template <class> class SourceOf, int Tokens, int Warps>
struct StreamConfig {
  using E = Encoding;
  using X = XType;
  using Source = SourceOf<E>;
  static constexpr int kWarps = Warps;
  static constexpr int kThreads = 32 * Warps;
  static constexpr int kTiles = Tokens / 8;
  /// The weights always become bf16, whose exponents cover the scales. An fp16 x is the exact sum of two bf16 terms.
  static constexpr int kTerms = std::is_same_v<X, Float16> ? 2 : 1;
  /// x takes 16 registers for each tile and term, and 16 more for each tile that is loaded a chunk ahead.
  static constexpr bool kLoadsAhead = kTiles * (kTerms + 1) * 16 <= (Warps == 8 ? 64 : 16);
};

template <class Config>
struct StreamParams {
  typename Config::Source source;
  Matrix x;
  Output output;
  StreamLaunch launch;
  int strips;
  int chunks;
  bool reads_early;
  int trigger;
  int prefetch;
};

/// A lane's 32 columns of one token in each tile: as loaded, and as the MMAs take them.
template <class Config>
struct RawTokens {
  uint4 part[Config::kTiles][2][2];

  __device__ void load(const Matrix& x, int batch, int chunk, int g, int t) {
#pragma unroll
    for (int tile = 0; tile < Config::kTiles; ++tile) {
      const int token = 8 * tile + g;
      const auto* row = static_cast<const uint16_t*>(x.data) + x.strides.offset(batch, token, 0);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int col = chunk * kAtomCols + 32 * t + 16 * (j / 2 ^ Config::Source::first_step(t)) + 8 * (j % 2);
        const bool inside = token < static_cast<int>(x.shape.rows) && col < static_cast<int>(x.shape.cols);
        part[tile][j / 2][j % 2] = inside ? __ldca(reinterpret_cast<const uint4*>(row + col)) : uint4{};
      }
    }
  }
};

template <class Config>
struct Tokens {
  uint2 b[Config::kTiles][2][4][Config::kTerms];

  __device__ explicit Tokens(const RawTokens<Config>& raw) {
#pragma unroll
    for (int tile = 0; tile < Config::kTiles; ++tile) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const uint4(&part)[2] = raw.part[tile][h];
        const uint32_t words[8] = {part[0].x, part[0].y, part[0].z, part[0].w,
                                   part[1].x, part[1].y, part[1].z, part[1].w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          uint2(&terms)[Config::kTerms] = b[tile][h][i];
          terms[0] = Config::Source::activations(words, i);
          if constexpr (Config::kTerms == 2) {
            split(terms[0].x, terms[1].x);
            split(terms[0].y, terms[1].y);
          }
        }
      }
    }
  }

  /// `high` comes as two fp16 values and leaves as their first 8 bits; `low` gets the other 3.
  __device__ static void split(uint32_t& high, uint32_t& low) {
    const auto whole = bits_as<__half2>(high);
    const auto top = bits_as<__half2>(high & 0xFFF8FFF8);
    const auto to_bf16 = [](__half2 pair) {
      return permute(__float_as_uint(__low2float(pair)), __float_as_uint(__high2float(pair)), 0x7632);
    };
    high = to_bf16(top);
    low = to_bf16(__hsub2(whole, top));
  }
};

/// Adds the product of an atom and x, with each row times its `factor`, to `totals`.
template <class Config>
__device__ __forceinline__ void add_product(const Share<typename Config::E>& share, const Tokens<Config>& x,
                                            uint2 multipliers, float2 factor, float4 (&totals)[Config::kTiles]) {
  using Decode = typename Config::Source::Decode;
  const uint32_t poison = Config::Source::poison(share);
  float sums[2][Config::kTiles][4] = {};
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const int h = j % 2;
    const int i = j / 2;
    const Fragment a =
        Decode::scaled(Config::Source::weights(share, h, i), (h == 0 ? multipliers.x : multipliers.y) | poison);
#pragma unroll
    for (int tile = 0; tile < Config::kTiles; ++tile) {
#pragma unroll
      for (const uint2 b : x.b[tile][h][i]) Decode::mma(sums[Config::kTiles == 1 ? h : 0][tile], a, b.x, b.y);
    }
  }
#pragma unroll
  for (int tile = 0; tile < Config::kTiles; ++tile) {
    const auto sum = [&](int c) {
      return Config::kTiles == 1 ? sums[0][tile][c] + sums[1][tile][c] : sums[0][tile][c];
    };
    float4& total = totals[tile];
    total = {fmaf(sum(0), factor.x, total.x), fmaf(sum(1), factor.x, total.y), fmaf(sum(2), factor.y, total.z),
             fmaf(sum(3), factor.y, total.w)};
  }
}

/// Applies the scales in the way that is exact for them.
template <class Config>
__device__ __forceinline__ void add_atom(const Share<typename Config::E>& share, const Tokens<Config>& x, int t,
                                         float4 (&totals)[Config::kTiles]) {
  using E = typename Config::E;
  using Decode = typename Config::Source::Decode;
  using Range = typename Decode::Range;
  const RawScales scales = share.scales;
  const float restore = Decode::restoring_factor(Range::kTop);
  if constexpr (E::kIsNvfp4) {
    const int first = Config::Source::first_step(t);
    const uint2 multipliers{Decode::nvfp4_multipliers(scales, first), Decode::nvfp4_multipliers(scales, first ^ 1)};
    add_product(share, x, multipliers, {restore, restore}, totals);
  } else if constexpr (E::kIsBlockwise) {
    add_product(share, x, {Decode::kUnit, Decode::kUnit}, bits_as<float2>(scales), totals);
  } else {
    const auto is_outside = [](uint32_t scale) { return scale - Range::kBottom > Range::kTop - Range::kBottom; };
    if (__any_sync(~0U, is_outside(scales.top) || is_outside(scales.bottom))) [[unlikely]] {
      // Zero blocks usually have the least scale, and any finite multiplier suits them.
      const uint2 nonzero = Config::Source::nonzero(share);
      const auto matters = [&](uint32_t scale, uint32_t any) {
        return is_outside(scale) && (any || scale == E8M0::kNan);
      };
      if (__any_sync(~0U, matters(scales.top, nonzero.x) || matters(scales.bottom, nonzero.y))) {
#pragma unroll 1
        for (int block = 0; block < 4; ++block) {
          const uint32_t only = block == t ? Decode::kUnit : 0;
          const auto scale_of = [&](uint32_t own) { return E8M0::decode(__shfl_sync(~0U, own, block, 4)); };
          add_product(share, x, {only, only}, {scale_of(scales.top), scale_of(scales.bottom)}, totals);
        }
        return;
      }
    }
    const uint32_t multipliers = Decode::exponent_multipliers(scales, both_halves(Range::kTop));
    add_product(share, x, {multipliers, multipliers}, {restore, restore}, totals);
  }
}

/// Walks a warp's atoms in the order in which it multiplies them.
template <int Warps>
struct AtomCursor {
  int pass_start;
  int pass_end;
  int strip;
  int chunk;

  __device__ void advance(int warp, int chunks, int strips_per_pass, int block_end) {
    if (++strip < pass_end) return;
    chunk += Warps;
    if (chunk >= chunks) {
      chunk = warp;
      pass_start = pass_end;
      pass_end = min(pass_end + strips_per_pass, block_end);
    }
    strip = pass_start;
  }
};

template <class Config>
__global__ __launch_bounds__(Config::kThreads,
                             2) void stream_kernel(const __grid_constant__ StreamParams<Config> params) {
  constexpr int kWarps = Config::kWarps;
  const StreamLaunch& launch = params.launch;
  const Whereabouts self = Whereabouts::find();
  const int warp = self.warp;
  const int lane = self.lane;
  uint8_t* shared = self.shared;
  const int g = lane / 4;
  const int t = lane % 4;

  const int batch = blockIdx.x / launch.blocks_per_matrix;
  const int x_batch = params.x.shape.batch > 1 ? batch : 0;
  const int block = blockIdx.x % launch.blocks_per_matrix;
  const int least = params.strips / launch.blocks_per_matrix;
  const int extra = params.strips % launch.blocks_per_matrix;
  const int block_start = block * least + min(block, extra);
  const int block_end = block_start + least + (block < extra ? 1 : 0);

  const int tokens = params.x.shape.rows;
  const int pairs = (tokens + 1) / 2;
  const int totals_per_warp = launch.strips_per_pass * pairs * 8;
  auto* full = reinterpret_cast<FullBarrier*>(shared) + warp * launch.slots;
  uint8_t* ring = shared + kStreamHeaderBytes + warp * launch.slots * launch.slot_bytes;
  auto* all_totals = reinterpret_cast<float4*>(shared + kStreamHeaderBytes + kWarps * launch.slots * launch.slot_bytes);

  if (lane < launch.slots) full[lane].init(Config::Source::kArrivals);
  cutlass::arch::fence_barrier_init();
  __syncwarp();

  // A warp with no chunk starts at the end.
  AtomCursor<kWarps> next{block_start, min(block_start + launch.strips_per_pass, block_end),
                          warp < params.chunks ? block_start : block_end, warp};
  const auto step = [&](AtomCursor<kWarps>& cursor) {
    cursor.advance(warp, params.chunks, launch.strips_per_pass, block_end);
  };
  bool may_trigger = false;
  const auto fetch = [&](int slot) {
    if (next.strip >= block_end) {
      if (may_trigger && params.trigger == 0) cudaTriggerProgrammaticLaunchCompletion();
      return;
    }
    params.source.fetch({batch, next.strip, next.chunk}, ring + slot * launch.slot_bytes, full[slot], lane);
    step(next);
  };
  const auto fill_ring = [&] {
    for (int slot = 0; slot < launch.slots; ++slot) fetch(slot);
  };

  // The previous kernel may still be writing weights that are not prepared. L2 stays coherent with it.
  if (params.trigger == 2) cudaTriggerProgrammaticLaunchCompletion();
  if (params.reads_early) fill_ring();
  {
    AtomCursor<kWarps> ahead = next;
    for (int i = 0; i < (params.reads_early ? 0 : launch.slots) + params.prefetch && ahead.strip < block_end;
         ++i, step(ahead)) {
      params.source.prefetch({batch, ahead.strip, ahead.chunk}, lane);
    }
  }
  for (int n = block_start * kStripRows + threadIdx.x; n < block_end * kStripRows; n += Config::kThreads) {
    Column::prefetch(params.output, batch, n);
    params.source.prefetch_column(batch, n);
  }
  if (params.trigger == 3 && next.strip >= block_end && warp == 0) cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
  RawTokens<Config> raw;
  raw.load(params.x, x_batch, warp, g, t);
  if (!params.reads_early) fill_ring();
  may_trigger = warp == 0;
  if (params.trigger == 1 || (warp == 0 && next.strip >= block_end)) cudaTriggerProgrammaticLaunchCompletion();

  RingPosition position;
  for (int pass_start = block_start; pass_start < block_end; pass_start += launch.strips_per_pass) {
    const int strips = min(launch.strips_per_pass, block_end - pass_start);
    const int cols = strips * kStripRows;
    const int col = threadIdx.x % cols;
    const int n = pass_start * kStripRows + col;
    const bool is_broken = params.source.is_broken(batch, n);
    const Column column = Column::load(params.output, batch, n);

    for (int chunk = warp; chunk < params.chunks; chunk += kWarps) {
      const int following = chunk + kWarps < params.chunks ? chunk + kWarps : warp;
      const bool is_last = following == warp && pass_start + strips == block_end;
      const Tokens<Config> x(raw);
      if (Config::kLoadsAhead && !is_last) raw.load(params.x, x_batch, following, g, t);

      float4* own_totals = all_totals + warp * totals_per_warp + t * 8 + g;
#pragma unroll 1
      for (int strip = 0; strip < strips; ++strip, own_totals += pairs * 8) {
        float4 totals[Config::kTiles] = {};
#pragma unroll
        for (int tile = 0; tile < Config::kTiles; ++tile) {
          if (chunk != warp && 4 * tile + t < pairs) totals[tile] = own_totals[32 * tile];
        }
        full[position.stage].wait(position.phase);
        add_atom(params.source.load(ring + position.stage * launch.slot_bytes, g, t), x, t, totals);
        __syncwarp();
        fetch(position.stage);
        position.advance(launch.slots);
#pragma unroll
        for (int tile = 0; tile < Config::kTiles; ++tile) {
          if (4 * tile + t < pairs) own_totals[32 * tile] = totals[tile];
        }
      }
      if (!Config::kLoadsAhead && !is_last) raw.load(params.x, x_batch, following, g, t);
    }

    __syncthreads();
    const int token_step = Config::kThreads / cols;
    const int first_token = threadIdx.x / cols;
    if (first_token < token_step && n < params.output.out.shape.cols) {
      for (int token = first_token; token < tokens; token += token_step) {
        const float4* cell = all_totals + (col / kStripRows * pairs + token / 2) * 8 + col % 8;
        const float* part = reinterpret_cast<const float*>(cell) + col % kStripRows / 8 * 2 + token % 2;
        float sum = 0;
#pragma unroll
        for (int v = 0; v < kWarps; ++v) sum += v < params.chunks ? part[v * totals_per_warp * 4] : 0;
        write_one(params.output, batch, token, n, is_broken ? __uint_as_float(kFloatNan) : sum, column);
      }
    }
    if (pass_start + strips < block_end) __syncthreads();
  }
}

template <class Config, class WeightMatrix>
void launch_stream(const Multiplication& job, const WeightMatrix& w, Stream stream) {
  const PreparedLayout layout = job.work.layout();
  const StreamParams<Config> params{
      Config::Source::of(w), job.x,         job.output,           stream_launch(job.work, job.algorithm, *job.gpu),
      layout.strips,         layout.chunks, job.work.is_prepared, job.algorithm.knob[0],
      job.algorithm.knob[3]};
  const Grid grid{dim3(job.work.batch * params.launch.blocks_per_matrix), dim3(Config::kThreads),
                  params.launch.shared_bytes};
  launch<stream_kernel<Config>>(grid, params, stream);
}

}  // namespace blockscale::gpu

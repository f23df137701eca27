// Weight streaming, for up to 16 tokens: mma.sync with the weights as the row operand.
//
// A block owns whole strips, so nothing is reduced between blocks, and takes them a pass of several at a time. Its
// multiplying warps split K: in each round they take one chunk each, load its x into registers, and run through the
// strips of the pass. Each adds the sums of an atom to fp32 totals of its own in shared memory. At the end of a pass
// one thread for each output adds the warps' totals in order.
//
// Warp roles: the multiplying warps, then one that loads atoms and one that loads x. A block takes half an SM, so that
// the next call can load its first weights while this one ends.
//
// Shared memory: `StreamHeader` | w ring | x ring | totals, as [warp][strip][token pair][g] of float4.
#pragma once

#include "cuda/kernels.h"
#include "cuda/sm90/stream_math.cuh"

namespace blockscale::gpu {

template <class Encoding, class XType, template <class, int> class SourceOf, int Tokens, int Warps>
struct StreamConfig {
  using E = Encoding;
  using Source = SourceOf<E, Warps>;
  static constexpr int kWarps = Warps;
  static constexpr int kMathThreads = 32 * Warps;
  static constexpr int kThreads = kMathThreads + 64;
  static constexpr int kXPitch = StreamShape{Warps}.x_pitch();
  static constexpr int kTiles = Tokens / 8;
  /// The weights always become bf16, whose exponents cover the scales. An fp16 x is the exact sum of two bf16 terms.
  static constexpr int kTerms = std::is_same_v<XType, Float16> ? 2 : 1;
  static constexpr bool kReadsAhead = Warps == 8 && kTiles * kTerms * E::kBits <= 8;
  /// x takes 16 registers for each tile and term, and two blocks an SM leave a thread 96.
  static constexpr int kBlocksPerSm = kTiles * kTerms < 4 ? 2 : 1;
};

template <class Config>
struct StreamParams {
  typename Config::Source source;
  Matrix x;
  Output output;
  StreamLaunch launch;
  int strips;
  int chunks;
  int trigger;
  int prefetch;
  unsigned long long* trace;
};

struct StreamHeader {
  RingBarriers x;
  RingBarriers w;
  volatile int previous_has_ended;
};
static_assert(sizeof(StreamHeader) <= kStreamHeaderBytes && kStreamHeaderBytes % 128 == 0);

template <class Config>
class StreamBlock {
 public:
  static constexpr int kWarps = Config::kWarps;

  __device__ StreamBlock(const StreamParams<Config>& params, uint8_t* shared)
      : params_(params),
        launch_(params.launch),
        header_(*reinterpret_cast<StreamHeader*>(shared)),
        tokens_(params.x.shape.rows),
        w_{header_.w, shared + kStreamHeaderBytes, launch_.w_stage_bytes, launch_.w_stages},
        x_{header_.x, w_.data + w_.stages * w_.stage_bytes, tokens_ * Config::kXPitch, launch_.x_stages} {
    const unsigned blocks = launch_.blocks_per_matrix;
    const unsigned block = blockIdx.x % blocks;
    const unsigned extra = params.strips % blocks;
    batch_ = blockIdx.x / blocks;
    first_strip_ = block * (params.strips / blocks) + min(block, extra);
    end_strip_ = first_strip_ + params.strips / blocks + (block < extra ? 1 : 0);
  }

  __device__ void initialize(int warp) {
    trace(params_.trace, 0, threadIdx.x == 0);
    header_.w.initialize(warp, 0, w_.stages, Config::Source::kArrivals, kWarps);
    header_.x.initialize(warp, 2, x_.stages, 1, kWarps);
    if (threadIdx.x == 0) header_.previous_has_ended = 0;
    __syncthreads();
    trace(params_.trace, 1, threadIdx.x == 0);
  }

  __device__ void load_weights(int lane) {
    const auto& source = params_.source;
    const int strips = end_strip_ - first_strip_;
    if (params_.trigger == 0) cudaTriggerProgrammaticLaunchCompletion();
    if constexpr (!Config::Source::kIsPrepared) {
      // The previous kernel may still be writing these weights, but L2 stays coherent with it.
      int left = params_.prefetch ? params_.prefetch % 100 : 8;
      for_each_stage([&](StageIndex at) {
        source.prefetch(at, lane);
        const long long start = clock64();
        while (clock64() - start < (params_.prefetch / 100) * w_.stage_bytes / 32 && !header_.previous_has_ended) {
        }
        return --left > 0 && !header_.previous_has_ended;
      });
      cudaGridDependencySynchronize();
    }
    Pacer pacer(launch_.pacing, strips * ceil_div(params_.chunks, kWarps),
                params_.trigger == 0 ? 2 : params_.trigger - 1);
    pacer.flag_ = &header_.previous_has_ended;
    for_each_stage([&](StageIndex at) {
      pacer.wait_for_turn(w_);
      source.fetch(at, w_, lane);
      w_.advance();
      return true;
    });
    trace(params_.trace, 2, lane == 0);
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();
    if constexpr (!Config::Source::kIsPrepared) asm volatile("cp.async.wait_all;");
  }

  __device__ void load_activations(int lane) {
    const Matrix& x = params_.x;
    const int cols = (end_strip_ - first_strip_) * kStripRows;
    Column::prefetch(params_.output, batch_, first_strip_ * kStripRows, cols, lane);
    params_.source.prefetch_states(batch_, first_strip_ * kStripRows, cols, lane);
    if (!cute::elect_one_sync()) return;
    const auto* first = static_cast<const uint16_t*>(x.data) + (x.shape.batch > 1 ? batch_ * x.strides.batch : 0);
    cudaGridDependencySynchronize();
    header_.previous_has_ended = 1;
    for (int pass = first_strip_; pass < end_strip_; pass += launch_.strips_per_pass) {
      for (int col = 0; col < params_.chunks * kAtomCols; col += kWarps * kAtomCols) {
        const int bytes = 2 * min(static_cast<int>(x.shape.cols) - col, kWarps * kAtomCols);
        x_.wait_until_empty();
        x_.full().arrive_and_expect_tx(tokens_ * bytes);
#pragma unroll 4
        for (int token = 0; token < tokens_; ++token) {
          copy_bytes(first + token * x.strides.row + col, x_.stage() + token * Config::kXPitch, bytes, x_.full(),
                     CacheHint::EVICT_NORMAL);
        }
        x_.advance();
      }
    }
  }

  /// A warp runs alone on its critical path, so all that its loops need is worked out once, before the wait.
  __device__ void multiply(int warp, int lane) {
    const int g = lane / 4;
    const int t = pinned(lane % 4);
    const int pairs = (tokens_ + 1) / 2;
    w_.pin();
    x_.pin();
    const int chunks = uniform(params_.chunks);
    const int x_cols = pinned(static_cast<int>(params_.x.shape.cols) - warp * kAtomCols - 32 * t);
    const int ragged_round = uniform(params_.x.shape.cols / kAtomCols - warp);
    ShareOffsets offsets = params_.source.locate(warp, g, t);
    offsets = {{pinned(offsets.codes[0]), pinned(offsets.codes[1])}, pinned(offsets.scales)};
    // Tokens past the last repeat it. Their sums are not kept.
    int x_offsets[Config::kTiles][2];
#pragma unroll
    for (int i = 0; i < Config::kTiles * 2; ++i) {
      const int col = warp * kAtomCols + 32 * t + kStepCols * (i % 2 ^ Config::Source::first_step(t));
      x_offsets[i / 2][i % 2] = pinned(min(i / 2 * 8 + g, tokens_ - 1) * Config::kXPitch + 2 * col);
    }
    const int strip_totals = uniform(pairs * 8);
    const int warp_totals = uniform(launch_.strips_per_pass * pairs * 8);
    const int pairs_left = pinned(pairs - t);
    float4* const first_total = all_totals() + pinned(warp * warp_totals + t * 8 + g);

    // Each atom is read into registers while the one before it is multiplied.
    int atoms_left = (end_strip_ - first_strip_) * ceil_div(chunks, kWarps);
    const auto read_atom = [&] {
      if (atoms_left > 0) w_.wait_until_full();
      return params_.source.load(w_.stage(), offsets);
    };
    const auto release_atom = [&] {
      __syncwarp();
      if (atoms_left-- > 0) w_.release(w_.advance());
    };
    Share<typename Config::E> next;

    for (int pass = first_strip_; pass < end_strip_; pass += launch_.strips_per_pass) {
      const int strips = uniform(min(launch_.strips_per_pass, end_strip_ - pass));
      // Each thread finishes one column, for every few tokens.
      const unsigned cols = strips * kStripRows;
      const int col = threadIdx.x % cols;
      const int first_part = pinned((col / kStripRows * strip_totals + col % 8) * 4 + col % kStripRows / 8 * 2);
      const ColumnWriter writer(params_.output, batch_, pass * kStripRows + col);
      const int token_step = uniform(Config::kMathThreads / cols);
      const int first_token = pinned(threadIdx.x / cols < token_step ? threadIdx.x / cols : tokens_);
      cudaGridDependencySynchronize();
      trace(params_.trace, 3, threadIdx.x == 0 && pass == first_strip_);
      const bool is_broken = params_.source.is_broken(batch_, pass * kStripRows + col);
      Column column = Column::load(params_.output, batch_, pass * kStripRows + col);
      if (is_broken) column.scale = __uint_as_float(kFloatNan);
      if (Config::kReadsAhead && pass == first_strip_) {
        next = read_atom();
        release_atom();
      }
      if (params_.trace && pass == first_strip_) {
        x_.wait_until_full();
        trace(params_.trace, 4, threadIdx.x == 0);
      }

#pragma unroll 1
      for (int round = 0; round < chunks; round += kWarps) {
        x_.wait_until_full();
        const Tokens<Config> x(x_.stage(), x_offsets, round == ragged_round, x_cols - round * kAtomCols, t);
        __syncwarp();
        x_.release(x_.advance());
        float4* own_totals = first_total;
#pragma unroll 1
        for (int strip = 0; strip < strips; ++strip, own_totals += strip_totals) {
          const auto share = Config::kReadsAhead ? next : read_atom();
          if (Config::kReadsAhead) next = read_atom();
          float4 totals[Config::kTiles] = {};
#pragma unroll
          for (int tile = 0; tile < Config::kTiles; ++tile) {
            if (round > 0 && 4 * tile < pairs_left) totals[tile] = own_totals[32 * tile];
          }
          release_atom();
          if (round + warp < chunks) add_atom(share, x, t, totals);
#pragma unroll
          for (int tile = 0; tile < Config::kTiles; ++tile) {
            if (4 * tile < pairs_left) own_totals[32 * tile] = totals[tile];
          }
        }
      }
      trace(params_.trace, 5, threadIdx.x == 0);
      cutlass::arch::NamedBarrier::sync(Config::kMathThreads, 0);
#pragma unroll 1
      for (unsigned token = first_token; token < tokens_; token += token_step) {
        const float* part = &all_totals()->x + first_part + token / 2 * 32 + token % 2;
        float sums[2] = {};
#pragma unroll
        for (int v = 0; v < kWarps; ++v) sums[v % 2] += part[v * warp_totals * 4];
        writer.write(token, sums[0] + sums[1], column);
      }
      trace(params_.trace, 7, threadIdx.x == 0);
      if (pass + strips < end_strip_) cutlass::arch::NamedBarrier::sync(Config::kMathThreads, 0);
    }
  }

 private:
  __device__ float4* all_totals() const { return reinterpret_cast<float4*>(x_.data + x_.stages * x_.stage_bytes); }

  /// In the order in which they are multiplied, until `function` returns false.
  template <class Function>
  __device__ void for_each_stage(Function function) const {
    for (int pass = first_strip_; pass < end_strip_; pass += launch_.strips_per_pass) {
      for (int chunk = 0; chunk < params_.chunks; chunk += kWarps) {
#pragma unroll 1
        for (int strip = pass; strip < min(pass + launch_.strips_per_pass, end_strip_); ++strip) {
          if (!function(StageIndex{batch_, strip, chunk})) return;
        }
      }
    }
  }

  const StreamParams<Config>& params_;
  const StreamLaunch& launch_;
  StreamHeader& header_;
  int tokens_;
  Ring w_;
  Ring x_;
  int batch_;
  int first_strip_;
  int end_strip_;
};

template <class Config>
__global__ __launch_bounds__(Config::kThreads, Config::kBlocksPerSm) void stream_kernel(
    const __grid_constant__ StreamParams<Config> params) {
  const int warp = uniform(threadIdx.x / 32);
  const int lane = threadIdx.x % 32;
  StreamBlock<Config> block(params, dynamic_shared());
  block.initialize(warp);
  if (warp < Config::kWarps) {
    block.multiply(warp, lane);
  } else if (warp == Config::kWarps) {
    block.load_weights(lane);
  } else {
    block.load_activations(lane);
  }
}

template <class Config, class WeightMatrix>
void launch_stream(const Multiplication& job, const WeightMatrix& w, Stream stream) {
  const PreparedLayout layout = job.work.layout();
  const StreamLaunch shape = stream_launch(job.work, job.algorithm, *job.gpu);
  const StreamParams<Config> params{Config::Source::of(w),
                                    job.x,
                                    job.output,
                                    shape,
                                    layout.strips,
                                    layout.chunks,
                                    job.algorithm.knob[0],
                                    job.algorithm.knob[3],
                                    job.algorithm.trace};
  const Grid grid{dim3(job.work.batch * shape.blocks_per_matrix), dim3(Config::kThreads), shape.shared_bytes};
  launch<stream_kernel<Config>>(grid, params, stream);
}

}  // namespace blockscale::gpu

// Codes, or floats on their way to them, to a `FoldedMatrix`. A block takes one group of tokens in one chunk. A warp
// takes 8 or 16 of its rows, and lane (g, t) block t of row g, or of rows g and g + 8.
#include "cuda/codec_fp8.cuh"
#include "cuda/convert/frame.cuh"
#include "cuda/fold_sources.cuh"
#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace blockscale::gpu {
namespace {

constexpr int kMostTokens = 128;
constexpr int kBlockWords = 8;
constexpr int kMostDrop = Float16::kBias - 1;

template <class Source>
struct Params {
  Source source;
  FoldedMatrix x;
  Order order;      ///< that the other operand has
  unsigned groups;  ///< in one matrix, with those that fill its last tile
  bool is_resident;
};

template <class Source>
struct GroupedParams {
  Source source;
  FoldedMatrix x;
  Order order;
  GroupTiling groups;
  int block_chunks;
};

/// Over the four lanes that share a row.
template <class T>
__device__ inline T quad_max(T value) {
  value = max(value, __shfl_xor_sync(~0U, value, 1));
  return max(value, __shfl_xor_sync(~0U, value, 2));
}

/// One block in fp16, and the biased exponents that it can be moved under.
struct Block {
  __half2 pairs[2 * kBlockWords];
  int exponent;  ///< that `pairs` are under now
  bool is_nan;
  int least;  ///< below this the codes would overflow
  int most;   ///< above this MXFP4 would be rounded, MXFP8 would move by more than 2^-10 of the block's largest value,
              ///< and NVFP4 would turn subnormal

  template <class E>
  __device__ explicit Block(const Quarter<E>& quarter) : is_nan(E::kIsMx && quarter.scales == E8M0::kNan) {
    constexpr int kGain = std::is_same_v<E, Mxfp4> ? E4M3::kMaxExponent - E2M1::kMaxExponent : 0;
    __half2 peaks{};
#pragma unroll
    for (int i = 0; i < kBlockWords; ++i) {
      uint32_t word = quarter.codes.word[i * E::kBits / 8];
      if constexpr (E::kBits == 4) {
        const uint32_t signs = pick_bytes(word << 4, word, i % 2 == 0 ? 0x5140 : 0x7362);
        word = look_up(fp4_table<E4M3>(0, kGain), (word & 0x77777777) >> 16 * (i % 2), signs);
      }
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        __half2& pair = pairs[2 * i + j];
        pair = to_halves(word >> 16 * j);
        if constexpr (E::kIsNvfp4) pair = __hmul2(pair, to_halves(pick_bytes(quarter.scales, 0, i / 4 * 0x11)));
        peaks = __hmax2(peaks, __habs2(pair));
      }
    }
    const int peak = __half_as_ushort(__hmax(peaks.x, peaks.y));
    const int peak_exponent = (peak >> Float16::kMantissa) - Float16::kBias;
    exponent = E::kIsNvfp4 ? 127 : static_cast<int>(quarter.scales) - kGain;
    if constexpr (E::kIsNvfp4) {
      least = exponent + max(peak_exponent + 1 - E4M3::kMaxExponent, -kMostDrop);
      most = exponent + peak_exponent + 2;
    } else {
      least = max(exponent, 0);
      most = exponent + (E::kBits == 4 ? kGain + E2M1::kMinExponent - E4M3::kMinExponent : max(peak_exponent, 0));
    }
    if (peak == 0 || is_nan) {
      least = 0;
      most = 255;
    }
  }

  __device__ static __half2 to_halves(uint32_t codes) { return __nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3); }

  __device__ void store(int under, Order order, uint8_t* to) const {
    const int drop = min(max(under - exponent, -kMostDrop), kMostDrop);
    const auto factor = bits_as<__half2>(both_halves(is_nan ? 0x7FFF : (Float16::kBias - drop) << Float16::kMantissa));
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      Words codes;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        codes.word[i] = to_e4m3(__hmul2(pairs[8 * step + 2 * i], factor), __hmul2(pairs[8 * step + 2 * i + 1], factor));
      }
      reinterpret_cast<Words*>(to)[step] = Atom<Mxfp8>::to_cell(order, codes);
    }
  }
};

/// Where a block's results go.
struct Target {
  uint8_t* codes;  ///< of the first row and column of the source's matrix
  int64_t rows;    ///< of that matrix
  int64_t tile;
  int chunk;
  int half_of_tile;
  unsigned warps;  ///< that take part
};

__device__ bool has_halves(const FoldedMatrix& x) { return ScaleRecord::group_tokens(x.tile_tokens) < x.tile_tokens; }

template <class Source>
constexpr int kWarpRows = 8 * kLaneRows<Source>;

template <class Source>
__device__ int row_in_block() {
  return threadIdx.y * kWarpRows<Source> + threadIdx.x / 4;
}

/// `corner` is that of the block's rows and columns in the source.
template <class E, class Source>
__device__ __forceinline__ void fold_block(const Source& source, Position corner, const FoldedMatrix& x, Order order,
                                           const Target& target) {
  constexpr int kRows = kLaneRows<Source>;
  __shared__ int4 needs_by_turns[2][kMostPassWarps];
  int4* needs = needs_by_turns[target.chunk % 2];
  const bool is_halved = has_halves(x);
  const int half_of_tile = target.half_of_tile;
  const int lane = threadIdx.x;
  const int t = lane % 4;
  const int in_group = row_in_block<Source>();
  const Position at{corner.batch, corner.row + in_group, corner.col + t * Quarter<E>::kCols};
  uint8_t* record = x.records + (target.tile * x.chunks() + target.chunk) * ScaleRecord::bytes(x.tile_tokens);

  Quarter<E> rows[kRows] = {};
  if (at.row - lane / 4 < target.rows) load_blocks(source, at, rows);
  const Block blocks[2] = {Block(rows[0]), Block(rows[kRows - 1])};
  const int top = quad_max(blocks[0].least);
  const int of_row[2] = {top, kRows == 2 ? quad_max(blocks[1].least) : top};
  // The least and the most exponent that suit the whole group, and whether some row has none.
  const auto merged = [](int least, int most, bool splits) {
    return int4{__reduce_max_sync(~0U, least), __reduce_min_sync(~0U, most), __any_sync(~0U, splits)};
  };
  int4 need = merged(max(of_row[0], of_row[1]), min(blocks[0].most, blocks[1].most),
                     of_row[0] > blocks[0].most || of_row[1] > blocks[1].most);
  if (target.warps > 1) {
    if (lane == 0) needs[threadIdx.y] = need;
    __barrier_sync_count(1, 32 * target.warps);
    need = needs[min(threadIdx.x, target.warps - 1)];
    need = merged(need.x, need.y, need.z != 0);
  }
  const int of_group = need.x;
  const bool is_huge = of_group > ScaleRecord::kHugeExponent;
  const bool by_group = !is_huge && need.x <= need.y;
  const bool by_token = !is_huge && need.z == 0;
  // Each half of a tile writes every other word of the record's head.
  if (threadIdx.y == 0 && lane < ScaleRecord::kFirstBlock / 4 && (!is_halved || lane % 2 == half_of_tile)) {
    const float by_block = is_huge ? ScaleRecord::kHuge : ScaleRecord::kByBlock;
    reinterpret_cast<float*>(record)[lane] = by_group   ? E8M0::decode(of_group)
                                             : by_token ? ScaleRecord::kByToken
                                                        : by_block;
  }
#pragma unroll
  for (int half = 0; half < kRows; ++half) {
    const int under = by_group ? of_group : by_token ? of_row[half] : blocks[half].least;
    const int64_t row = at.row + 8 * half;
    if (row < target.rows) blocks[half].store(under, order, target.codes + row * x.pitch() + at.col);

    const uint32_t scale = __float_as_uint(E8M0::decode(under));
    uint32_t others = t == 0 ? 0 : scale >> ScaleRecord::shift(t);
    others |= __shfl_xor_sync(~0U, others, 1);
    others |= __shfl_xor_sync(~0U, others, 2);
    uint8_t* token =
        record + ScaleRecord::offset(half_of_tile * ScaleRecord::group_tokens(x.tile_tokens) + in_group + 8 * half);
    if (t == 0) *reinterpret_cast<uint32_t*>(token + ScaleRecord::kFirstBlock) = scale;
    if (t == 1) *reinterpret_cast<uint32_t*>(token + ScaleRecord::other_blocks(x.tile_tokens)) = others;
  }
}

template <class E, class Source>
__global__ __launch_bounds__(kMostTokens / kWarpRows<Source> * 32,
                             2 * kLaneRows<Source>) void fold_kernel(const __grid_constant__ Params<Source> params) {
  const FoldedMatrix& x = params.x;
  const unsigned chunks = x.chunks();
  const unsigned group = blockIdx.x / chunks;
  const int chunk = blockIdx.x % chunks;
  const Position corner{group / params.groups, group % params.groups * blockDim.y * kWarpRows<Source>,
                        int64_t{chunk} * kAtomCols};
  const int halves = has_halves(x) ? 1 : 0;
  const Target target{x.codes + corner.batch * x.shape.rows * x.pitch(),
                      x.shape.rows,
                      group >> halves,
                      chunk,
                      static_cast<int>(group & halves),
                      blockDim.y};
  convert::join_stream(params, params.is_resident);
  const Group whole{.matrix = static_cast<int>(corner.batch), .extent = {0, static_cast<int>(x.shape.rows)}};
  fold_block<E>(view_of<E, false>(params.source, whole, corner.row + row_in_block<Source>()), corner, x, params.order,
                target);
}

/// The tiles of groups of rows are those that `GroupScheduler` makes. Along K, a group's tile is a chunk.
template <class E, class Source>
__global__ __launch_bounds__(kMostTokens / kWarpRows<Source> * 32,
                             std::is_same_v<Source, GatedQuantizing>
                                 ? 1
                                 : 2) void grouped_fold_kernel(const __grid_constant__ GroupedParams<Source> params) {
  const FoldedMatrix& x = params.x;
  const int halves = has_halves(x) ? 1 : 0;
  const int half = blockIdx.x & halves;
  const int across = blockIdx.x >> halves;
  for_each_group_tile(params, [&](const GroupTile& found, unsigned number) {
    Group group = found.group;
    int first_row = half * blockDim.y * kWarpRows<Source>;
    int first_chunk = across * params.block_chunks;
    Target target{.half_of_tile = half};
    if (group.is_along_k) {
      first_row += across * x.tile_tokens;
      first_chunk = found.tile;
      target.codes = x.codes + int64_t{number - found.tile} * kAtomCols;
      target.rows = x.shape.rows;
      target.tile = across;
      target.chunk = number;
    } else {
      const Extent rows = found.even_share(WgmmaShape{x.tile_tokens}.width_step());
      first_row += rows.first;
      target.codes = x.codes + ((x.shape.batch > 1 ? group.matrix * x.shape.rows : 0) + group.extent.first) * x.pitch();
      target.rows = group.extent.count = rows.first + rows.count;
      target.tile = number;
      target.chunk = first_chunk;
    }
    // Along K the rows are those of w too, whose records the kernel reads whole.
    const int strips = max(ceil_div(group.extent.count - first_row, kStripRows), 1);
    target.warps =
        group.is_along_k ? blockDim.y : min(strips * kStripRows / kWarpRows<Source>, static_cast<int>(blockDim.y));
    if (threadIdx.y >= target.warps) return;
    const auto source = view_of<E, true>(params.source, group, first_row + row_in_block<Source>());
    Position corner{0, first_row, int64_t{first_chunk} * kAtomCols};
#pragma unroll 1
    for (int left = params.block_chunks; left > 0 && target.chunk < x.chunks();
         --left, corner.col += kAtomCols, ++target.chunk)
      fold_block<E>(source, corner, x, params.order, target);
  });
}

}  // namespace

void fold(const std::variant<QuantizedMatrix, PreparedMatrix, Quantizing>& source, const FoldedMatrix& x, Order order,
          const Groups& groups, Stream stream) {
  const int tokens = ScaleRecord::group_tokens(x.tile_tokens);
  const auto run = [&]<class E, class Source>(E, const Source& from) {
    const dim3 threads(32, tokens / kWarpRows<Source>);
    if constexpr (!E::kIsNvfp4 && !std::is_same_v<Source, PreparedMatrix>) {
      if (groups.exist()) {
        const auto* q = std::get_if<QuantizedMatrix>(&source);
        const bool along_k = groups.are_along_k();
        const auto tiling = GroupTiling::of(groups, along_k ? kAtomCols : x.tile_tokens,
                                            q != nullptr ? q->group_use() : GroupUse::kView);
        // Where there are blocks to spare, each takes several chunks for one search.
        const int block_chunks =
            along_k ? 1 : std::clamp<int64_t>(int64_t{tiling.most_tiles} * x.chunks() / (8 * current_gpu().sms), 1, 4);
        const int64_t across = (along_k ? x.tiles() : ceil_div(x.chunks(), block_chunks)) * (x.tile_tokens / tokens);
        const auto run_on = [&]<class Own>(const Own& own) {
          const GroupedParams<Own> params{own, x, order, tiling, block_chunks};
          launch<grouped_fold_kernel<E, Own>>(tiling.grid(across, threads), params, stream);
        };
        if constexpr (std::is_same_v<Source, Quantizing>) {
          return from.input.is_gated ? run_on(GatedQuantizing{from}) : run_on(from);
        } else {
          return run_on(from);
        }
      }
    }
    const auto in_matrix = static_cast<unsigned>(x.tiles() * x.tile_tokens / tokens);
    const int64_t blocks = x.shape.batch * in_matrix * x.chunks();
    const Params<Source> params{from, x, order, in_matrix, convert::is_resident(blocks * threads.x * threads.y)};
    launch<fold_kernel<E, Source>>({dim3(blocks), threads}, params, stream);
  };
  const auto run_any = [&]<class Source>(const Source& from) {
    if constexpr (!std::is_same_v<Source, Quantizing>) {
      if (from.format == Format::kNvfp4) return run(Nvfp4{}, from);
    }
    from.format == Format::kMxfp4 ? run(Mxfp4{}, from) : run(Mxfp8{}, from);
  };
  std::visit(run_any, source);
}

}  // namespace blockscale::gpu

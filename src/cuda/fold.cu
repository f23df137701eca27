// Codes, or floats on their way to them, to a `FoldedMatrix`. A block takes one group of tokens in one chunk. A warp
// takes 16 of its rows, and lane (g, t) block t of rows g and g + 8.
#include "core/recipe.h"
#include "cuda/codec_fp8.cuh"
#include "cuda/convert/frame.cuh"
#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace blockscale::gpu {
namespace {

constexpr int kMaxWarps = 8;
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

template <class E>
__device__ void load_share(const Quantizing& input, AtomShare share, Quarter<E> (&rows)[2]) {
  const Matrix& x = input.x;
  const auto quantize = [&](int half, Segment first, Segment second) {
    const Position at = share.position(half);
    const Recipe<E> recipe(default_rounding(input.format),
                           at.row < x.shape.rows ? input.tensor_scale.at(at.batch, at.row) : 1);
    const Segment segments[2] = {recipe.rescale(first), recipe.rescale(second)};
    const ScaleChoice choice = recipe.choose(max(peak_of(segments[0]), peak_of(segments[1])));
    const Codes<E> codes[2] = {Recipe<E>::encode(segments[0], choice), Recipe<E>::encode(segments[1], choice)};
    rows[half] = {bits_as<decltype(rows[half].codes)>(codes), choice.bits};
  };
  const Position bottom = share.position(1);
  if (size_of(x.dtype) == 2 && x.has_aligned_rows(16) && bottom.col + Quarter<E>::kCols <= x.shape.cols) {
    // With no branch between them, all the loads are in flight at once.
    Codes<BFloat16> packed[2][2] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Position at = share.position(i / 2);
      if (at.row < x.shape.rows)
        packed[i / 2][i % 2] = reinterpret_cast<const Codes<BFloat16>*>(x.address(at.batch, at.row, at.col))[i % 2];
    }
    const auto values = [&](const Codes<BFloat16>& bits) {
      return x.dtype == DType::kBFloat16 ? widen<BFloat16>(bits) : widen<Float16>(bits);
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) quantize(half, values(packed[half][0]), values(packed[half][1]));
    return;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Position at = share.position(half);
    const auto values = [&](int col) {
      return at.row < x.shape.rows ? load_segment(x, {at.batch, at.row, at.col + col}) : Segment{};
    };
    quantize(half, values(0), values(kSegment));
  }
}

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

template <class E, class Source>
__global__ __launch_bounds__(kMaxWarps * 32) void fold_kernel(const __grid_constant__ Params<Source> params) {
  const FoldedMatrix& x = params.x;
  __shared__ int4 needs[kMaxWarps];
  const unsigned chunks = x.chunks();
  const unsigned group = blockIdx.x / chunks;
  const AtomShare share{group / params.groups, static_cast<int>(group % params.groups * blockDim.y + threadIdx.y),
                        static_cast<int>(blockIdx.x % chunks), static_cast<int>(threadIdx.x)};
  const bool is_halved = ScaleRecord::group_tokens(x.tile_tokens) < x.tile_tokens;
  const int half_of_tile = is_halved ? group % 2 : 0;
  const int first_token = (half_of_tile * blockDim.y + threadIdx.y) * kStripRows;
  uint8_t* record =
      x.records + (int64_t{is_halved ? group / 2 : group} * chunks + share.chunk) * ScaleRecord::bytes(x.tile_tokens);
  convert::join_stream(params.is_resident);

  Quarter<E> rows[2] = {};
  if (int64_t{share.strip} * kStripRows < x.shape.rows) load_share(params.source, share, rows);
  const Block blocks[2] = {Block(rows[0]), Block(rows[1])};
  const int of_row[2] = {quad_max(blocks[0].least), quad_max(blocks[1].least)};
  // The least and the most exponent that suit the whole group, and whether some row has none.
  const auto merged = [](int least, int most, bool splits) {
    return int4{__reduce_max_sync(~0U, least), __reduce_min_sync(~0U, most), __any_sync(~0U, splits)};
  };
  int4 need = merged(max(of_row[0], of_row[1]), min(blocks[0].most, blocks[1].most),
                     of_row[0] > blocks[0].most || of_row[1] > blocks[1].most);
  if (blockDim.y > 1) {
    if (share.lane == 0) needs[threadIdx.y] = need;
    __syncthreads();
    need = needs[min(threadIdx.x, blockDim.y - 1)];
    need = merged(need.x, need.y, need.z != 0);
  }
  const int of_group = need.x;
  const bool is_huge = of_group > ScaleRecord::kHugeExponent;
  const bool by_group = !is_huge && need.x <= need.y;
  const bool by_token = !is_huge && need.z == 0;
  // Each half of a tile writes every other word of the record's head.
  if (threadIdx.y == 0 && share.lane < ScaleRecord::kFirstBlock / 4 && (!is_halved || share.lane % 2 == half_of_tile)) {
    const float by_block = is_huge ? ScaleRecord::kHuge : ScaleRecord::kByBlock;
    reinterpret_cast<float*>(record)[share.lane] = by_group   ? E8M0::decode(of_group)
                                                   : by_token ? ScaleRecord::kByToken
                                                              : by_block;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int under = by_group ? of_group : by_token ? of_row[half] : blocks[half].least;
    const Position at = share.position(half);
    if (at.row < x.shape.rows)
      blocks[half].store(under, params.order, x.codes + (at.batch * x.shape.rows + at.row) * x.pitch() + at.col);

    const uint32_t scale = __float_as_uint(E8M0::decode(under));
    uint32_t others = share.t() == 0 ? 0 : scale >> ScaleRecord::shift(share.t());
    others |= __shfl_xor_sync(~0U, others, 1);
    others |= __shfl_xor_sync(~0U, others, 2);
    uint8_t* token = record + ScaleRecord::offset(first_token + share.g() + 8 * half);
    if (share.t() == 0) *reinterpret_cast<uint32_t*>(token + ScaleRecord::kFirstBlock) = scale;
    if (share.t() == 1) *reinterpret_cast<uint32_t*>(token + ScaleRecord::other_blocks(x.tile_tokens)) = others;
  }
}

}  // namespace

void fold(const std::variant<QuantizedMatrix, PreparedMatrix, Quantizing>& source, const FoldedMatrix& x, Order order,
          Stream stream) {
  const int tokens = ScaleRecord::group_tokens(x.tile_tokens);
  const auto groups = static_cast<unsigned>(x.tiles() * x.tile_tokens / tokens);
  const Grid grid{dim3(x.shape.batch * groups * x.chunks()), dim3(32, tokens / kStripRows)};
  const bool is_resident =
      convert::is_resident(int64_t{grid.blocks.x} * grid.threads.y * 32 / convert::kThreads, convert::current_sms());
  const auto run = [&]<class Source>(const Source& from) {
    const Params<Source> params{from, x, order, groups, is_resident};
    if constexpr (!std::is_same_v<Source, Quantizing>) {
      if (from.format == Format::kNvfp4) return launch<fold_kernel<Nvfp4, Source>>(grid, params, stream);
    }
    from.format == Format::kMxfp4 ? launch<fold_kernel<Mxfp4, Source>>(grid, params, stream)
                                  : launch<fold_kernel<Mxfp8, Source>>(grid, params, stream);
  };
  std::visit(run, source);
}

}  // namespace blockscale::gpu

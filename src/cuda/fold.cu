// MX codes, or floats on their way to them, to a `FoldedMatrix`. A warp takes 16 rows of one chunk, and lane (g, t)
// block t of rows g and g + 8.
#include "core/recipe.h"
#include "cuda/codec_fp8.cuh"
#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace blockscale::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kBlockWords = 8;

template <class Source>
struct Params {
  Source source;
  FoldedMatrix x;
  Order order;  ///< of the weights that x will meet
  unsigned chunk_groups;
  unsigned strips;  ///< in one matrix, with those that fill its last tile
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

/// One block in fp16, and the biased exponents that it can be moved under.
struct Block {
  __half2 pairs[2 * kBlockWords];
  int exponent;  ///< that `pairs` are under now
  bool is_nan;
  int least;  ///< below this the codes would overflow
  int most;   ///< above this FP4 would be rounded, and FP8 would move by more than 2^-10 of the block's largest value

  template <class E>
  __device__ explicit Block(const Quarter<E>& quarter)
      : exponent(quarter.scales), is_nan(quarter.scales == E8M0::kNan) {
    constexpr int kFp4Gain = E4M3::kMaxExponent - E2M1::kMaxExponent;
    uint32_t any = 0;
    __half2 peaks{};
#pragma unroll
    for (int i = 0; i < kBlockWords; ++i) {
      uint32_t word = quarter.codes.word[i * E::kBits / 8];
      any |= E::nonzero_codes(word);
      if constexpr (E::kBits == 4) {
        const uint32_t signs = pick_bytes(word << 4, word, i % 2 == 0 ? 0x5140 : 0x7362);
        word = look_up(fp4_table<E4M3>(kFp4Gain), (word & 0x77777777) >> 16 * (i % 2), signs);
      }
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        pairs[2 * i + j] = __nv_cvt_fp8x2_to_halfraw2(word >> 16 * j, __NV_E4M3);
        peaks = __hmax2(peaks, __habs2(pairs[2 * i + j]));
      }
    }
    const int peak_exponent = (__half_as_ushort(__hmax(peaks.x, peaks.y)) >> Float16::kMantissa) - Float16::kBias;
    most = exponent + (E::kBits == 4 ? E2M1::kMinExponent - E4M3::kMinExponent : max(peak_exponent, 0));
    exponent -= E::kBits == 4 ? kFp4Gain : 0;
    least = max(exponent, 0);
    if (any == 0 || is_nan) {
      least = 0;
      most = 255;
    }
  }

  __device__ void store(int under, Order order, uint8_t* to) const {
    const int drop = min(max(under - exponent, 0), Float16::kBias - 1);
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
__global__ __launch_bounds__(kWarps * 32) void fold_kernel(const __grid_constant__ Params<Source> params) {
  const FoldedMatrix& x = params.x;
  const unsigned strip = blockIdx.x / params.chunk_groups;
  const AtomShare share{strip / params.strips, static_cast<int>(strip % params.strips),
                        static_cast<int>(blockIdx.x % params.chunk_groups * kWarps + threadIdx.y),
                        static_cast<int>(threadIdx.x)};
  const unsigned tile_strips = x.tile_tokens / kStripRows;
  uint8_t* record =
      x.records + (int64_t{strip / tile_strips} * x.chunks() + share.chunk) * ScaleRecord::bytes(x.tile_tokens);
  const int group = strip % tile_strips;
  if (params.is_resident) cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  if (share.chunk >= x.chunks()) return;

  Quarter<E> rows[2];
  load_share(params.source, share, rows);
  const Block blocks[2] = {Block(rows[0]), Block(rows[1])};
  const int of_row[2] = {quad_max(blocks[0].least), quad_max(blocks[1].least)};
  const int of_group = __reduce_max_sync(~0U, max(of_row[0], of_row[1]));
  const bool by_group = __all_sync(~0U, of_group <= min(blocks[0].most, blocks[1].most));
  const bool by_token = __all_sync(~0U, of_row[0] <= blocks[0].most && of_row[1] <= blocks[1].most);
  if (share.lane == 0) {
    reinterpret_cast<float*>(record)[group] = by_group   ? E8M0::decode(of_group)
                                              : by_token ? ScaleRecord::kByToken
                                                         : ScaleRecord::kByBlock;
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
    uint8_t* token = record + ScaleRecord::offset(group * kStripRows + share.g() + 8 * half);
    if (share.t() == 0) *reinterpret_cast<uint32_t*>(token + ScaleRecord::kFirstBlock) = scale;
    if (share.t() == 1) *reinterpret_cast<uint32_t*>(token + ScaleRecord::other_blocks(x.tile_tokens)) = others;
  }
}

}  // namespace

void fold(const std::variant<QuantizedMatrix, Quantizing>& source, const FoldedMatrix& x, Order order, const Gpu& gpu,
          Stream stream) {
  const auto chunk_groups = static_cast<unsigned>(ceil_div(x.chunks(), kWarps));
  const auto strips = static_cast<unsigned>(x.tiles() * x.tile_tokens / kStripRows);
  const Grid grid{dim3(x.shape.batch * strips * chunk_groups), dim3(32, kWarps)};
  const auto run = [&]<class Source>(const Source& from) {
    const Params<Source> params{from, x, order, chunk_groups, strips, grid.blocks.x <= gpu.sms && !knob("LATE")};
    from.format == Format::kMxfp4 ? launch<fold_kernel<Mxfp4, Source>>(grid, params, stream)
                                  : launch<fold_kernel<Mxfp8, Source>>(grid, params, stream);
  };
  std::visit(run, source);
}

}  // namespace blockscale::gpu

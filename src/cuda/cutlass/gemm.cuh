// Makes a `NativeKernel` of one of CUTLASS's pointer-array main loops and an epilogue of ours. A call is two launches:
// one fills the table of groups, and a persistent one multiplies.
//
// A `Config` has:
//   Formats        a `Pairing`
//   Gemm           the CUTLASS kernel
//   kFamily        the major compute capability
//   kSharedBytes   the most that a block may have there
#pragma once

// The builders need CuTe's tensors first.
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/detail.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cuda/cutlass/row_writer.h"
#include "cuda/cutlass/table.cuh"
#include "cuda/runtime.h"
#include "cuda/warp.cuh"

namespace blockscale::gpu {

/// The formats of x and w, in CUTLASS's terms.
template <Format X, Format W>
struct Pairing {
  static constexpr Format kX = X;
  static constexpr Format kW = W;
  static constexpr bool kIsFp4 = info(X).codes_per_byte == 2;
  /// TMA then gives each code of w a byte, which it does only for rows of whole 128s that are aligned to 32 bytes.
  static constexpr bool kIsMixed = !kIsFp4 && info(W).codes_per_byte == 2;
  static constexpr int kXMultiple = kIsFp4 ? 32 : 16;
  static constexpr int kWMultiple = kIsMixed ? 128 : kXMultiple;

  using Encoding = std::conditional_t<info(W).is_blockwise(), Blockwise,
                                      std::conditional_t<W == Format::kNvfp4, Nvfp4, Mxfp8>>;  ///< as far as scales go
  using Table = GroupTable<Encoding>;

  template <Format F>
  using Code = std::conditional_t<info(F).codes_per_byte == 2, cutlass::float_e2m1_t, cutlass::float_e4m3_t>;
  template <Format F>
  using Scaled = std::conditional_t<F == Format::kNvfp4, cutlass::nv_float4_t<cutlass::float_e2m1_t>,
                                    std::conditional_t<F == Format::kMxfp4, cutlass::mx_float4_t<cutlass::float_e2m1_t>,
                                                       cutlass::mx_float8_t<cutlass::float_e4m3_t>>>;

  /// A pointer in a layout's place asks for groups.
  template <class Arch, class Tile, class Cluster, class Stages, class Schedule>
  static auto build() {
    using XLayout = cutlass::layout::RowMajor*;
    using WLayout = cutlass::layout::ColumnMajor*;
    if constexpr (Encoding::kIsBlockwise) {
      return std::type_identity<cutlass::gemm::collective::CollectiveBuilder<
          Arch, cutlass::arch::OpClassTensorOp, Code<X>, cute::tuple<XLayout, decltype(Table{}.x.layouts)>, kXMultiple,
          Code<W>, cute::tuple<WLayout, decltype(Table{}.w.layouts)>, kWMultiple, float, Tile, Cluster, Stages,
          Schedule>>();
    } else {
      return std::type_identity<cutlass::gemm::collective::CollectiveBuilder<
          Arch, cutlass::arch::OpClassBlockScaledTensorOp, Scaled<X>, XLayout, kXMultiple, Scaled<W>, WLayout,
          kWMultiple, float, Tile, Cluster, Stages, Schedule>>();
    }
  }
  template <class... Choices>
  using Mainloop = typename decltype(build<Choices...>())::type::CollectiveOp;
};

using Nvfp4Pair = Pairing<Format::kNvfp4, Format::kNvfp4>;
using Mxfp4Pair = Pairing<Format::kMxfp4, Format::kMxfp4>;
using Mxfp8Pair = Pairing<Format::kMxfp8, Format::kMxfp8>;
using MixedPair = Pairing<Format::kMxfp8, Format::kMxfp4>;
using BlockwisePair = Pairing<Format::kFp8_1x128, Format::kFp8_128x128>;

template <class Mainloop, class Epilogue>
using GroupedGemm = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<cute::Shape<int, int, int>>,
                                                         Mainloop, Epilogue>;

/// What the epilogues share. They store from registers through `RowWriter`, so that one kernel serves every type of
/// output, with its scales and bias. CUTLASS's own take the type as a template parameter.
class DirectEpilogue {
 public:
  // The kernels ask for these and make no use of them.
  using DispatchPolicy = void;
  using ElementC = void;
  using ElementD = float;
  using InternalStrideC = cute::Stride<int64_t, cute::_1, cute::_0>;
  using InternalStrideD = InternalStrideC;
  using StrideC = InternalStrideC*;
  using StrideD = InternalStrideD*;

  struct Params {
    Output output;
    const int* first_rows = nullptr;
  };
  using Arguments = Params;

  static Params to_underlying_arguments(const auto& /*shapes*/, const Params& params, void* /*workspace*/) {
    return params;
  }
  static size_t get_workspace_size(const auto& /*shapes*/, const Params& /*params*/, int /*sms*/) { return 0; }

  __device__ explicit DirectEpilogue(const Params& params) : params_(params) {}

 protected:
  /// For row `row` of a tile. The tile's coordinates are (rows, columns, unused, group).
  template <class Sizes, class Tile, class Coordinates>
  __device__ RowWriter writer(Sizes sizes, Tile tile, Coordinates at, int row) const {
    const int matrix = cute::get<3>(at);
    return {params_.output,
            matrix,
            {params_.first_rows[matrix], cute::get<0>(sizes)},
            cute::get<0>(at) * cute::get<0>(tile) + row};
  }

 private:
  const Params& params_;
};

template <class Config>
struct TableParams {
  typename Config::Formats::Table table;
  NativeJob job;
};

template <class Config>
__global__ void describe_groups(const __grid_constant__ TableParams<Config> params) {
  wait_for_previous();
  const unsigned matrix = blockIdx.x * blockDim.x + threadIdx.x;
  if (matrix < params.job.output.out.shape.batch) params.table.describe(params.job, static_cast<int>(matrix));
}

/// nvcc and GCC 12 differ on whether some constants in CUTLASS's type are signed, so a signature cannot name it.
template <class Config>
struct GemmParams {
  typename Config::Gemm::Params all;
};

template <class Config>
__global__ __launch_bounds__(Config::Gemm::MaxThreadsPerBlock,
                             1) void native_gemm(const __grid_constant__ GemmParams<Config> params) {
  extern __shared__ __align__(1024) char gemm_storage[];
  typename Config::Gemm{}(params.all, gemm_storage);
}

template <class Config>
class NativeLauncher {
  using Formats = typename Config::Formats;
  using Table = typename Formats::Table;
  using Gemm = typename Config::Gemm;

  static constexpr int kCluster = cute::size(typename Gemm::ClusterShape{});
  static constexpr int kTableThreads = 64;
  static_assert(Gemm::SharedStorageSize <= Config::kSharedBytes, "CUTLASS's count of stages does not fit");

 public:
  static NativeKernel kernel() {
    const typename Gemm::TileShape tile;
    return {.family = Config::kFamily,
            .x_format = Formats::kX,
            .w_format = Formats::kW,
            .k_multiple = Formats::kWMultiple,
            .w_alignment = Formats::kIsMixed ? 32 : 16,
            .tile = {cute::get<0>(tile), cute::get<1>(tile), cute::get<2>(tile)},
            .cluster = kCluster,
            .stages = Gemm::DispatchPolicy::Stages,
            .workspace_bytes = workspace_bytes,
            .run = run};
  }

 private:
  /// The sizes of the groups are on the device only, so the grid fills the GPU.
  static typename Gemm::Arguments arguments(const Table& table, int64_t matrices, int sms) {
    typename Gemm::Arguments result{};
    result.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
    result.problem_shape = {static_cast<int>(matrices), table.sizes, nullptr};
    result.hw_info.sm_count = sms;
    const auto retype = []<class T>(T**& to, const void** from) { to = reinterpret_cast<T**>(from); };
    auto& loop = result.mainloop;
    retype(loop.ptr_A, table.x.codes);
    retype(loop.ptr_B, table.w.codes);
    retype(loop.ptr_SFA, table.x.scales);
    retype(loop.ptr_SFB, table.w.scales);
    loop.dA = table.x.strides;
    loop.dB = table.w.strides;
    loop.layout_SFA = table.x.layouts;
    loop.layout_SFB = table.w.layouts;
    result.epilogue.first_rows = table.first_rows;
    return result;
  }

  /// After the table come the tensor maps that each block keeps. They need no clearing.
  static int64_t workspace_bytes(int64_t matrices, int sms) {
    const Table table = Table::at(nullptr, matrices);
    return table.bytes + static_cast<int64_t>(Gemm::get_workspace_size(arguments(table, matrices, sms)));
  }

  /// Drivers up to 13.1 may set a bit that lets TMA touch the first 128 KiB of a tensor however small it is, and
  /// CUTLASS clears it only from 4.3.4 on. These maps are made before any tensor is known.
  static void assume_small_tensor(const auto& copy) {
    reinterpret_cast<uint64_t*>(const_cast<cute::TmaDescriptor*>(copy.get_tma_descriptor()))[1] &= ~(uint64_t{1} << 21);
  }

  static void run(const NativeJob& job, int sms, char* workspace, Stream stream) {
    const int64_t matrices = job.output.out.shape.batch;
    const Table table = Table::at(workspace, matrices);
    launch<describe_groups<Config>>({dim3(ceil_div(matrices, kTableThreads)), dim3(kTableThreads)},
                                    TableParams<Config>{table, job}, stream);

    auto all = arguments(table, matrices, sms);
    all.epilogue.output = job.output;
    auto params = Gemm::to_underlying_arguments(all, workspace + table.bytes);
    assume_small_tensor(params.mainloop.tma_load_a);
    assume_small_tensor(params.mainloop.tma_load_b);
    if constexpr (!Formats::Encoding::kIsBlockwise) {
      assume_small_tensor(params.mainloop.tma_load_sfa);
      assume_small_tensor(params.mainloop.tma_load_sfb);
    }
    // The scheduler reads the table without waiting for the kernel before it, so the two must not overlap.
    const Grid grid{Gemm::get_grid_shape(params), Gemm::get_block_shape(), Gemm::SharedStorageSize, kCluster, false};
    launch<native_gemm<Config>>(grid, GemmParams<Config>{params}, stream);
  }
};

template <template <class> class Config>
std::vector<NativeKernel> kernels_for_all_pairings() {
  return {NativeLauncher<Config<Nvfp4Pair>>::kernel(), NativeLauncher<Config<Mxfp4Pair>>::kernel(),
          NativeLauncher<Config<Mxfp8Pair>>::kernel(), NativeLauncher<Config<MixedPair>>::kernel(),
          NativeLauncher<Config<BlockwisePair>>::kernel()};
}

}  // namespace blockscale::gpu

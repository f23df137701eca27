// Each instruction set's conversions against the scalar definitions that the GPU compiles, and the GPU's atoms.
#include <gtest/gtest.h>

#include <random>

#include "core/atom.h"
#include "core/recipe.h"
#include "cpu/convert.h"
#include "cpu/multiply.h"

namespace blockscale {
namespace {

constexpr Format kFormats[] = {Format::kNvfp4,     Format::kMxfp4,     Format::kMxfp8,
                               Format::kMxfp8E5m2, Format::kFp8_1x128, Format::kFp8_128x128};
constexpr DType kFloatTypes[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

// NOLINTNEXTLINE(bugprone-random-generator-seed): a failure must repeat
std::mt19937 seeded() { return std::mt19937(0); }

struct OwnedFloats {
  OwnedFloats(DType dtype, Shape shape)
      : words(shape.rows * shape.cols), matrix{words.data(), dtype, shape, {0, shape.cols, 1}} {}

  std::vector<uint32_t> words;
  Matrix matrix;
};

struct OwnedCodes {
  OwnedCodes(Format format, Shape shape, float tensor_scale = 1)
      : bytes(QuantizedMatrix::scratch_bytes(format, shape)),
        matrix(QuantizedMatrix::scratch(bytes.data(), format, shape, {tensor_scale})) {}

  std::vector<uint8_t> bytes;
  QuantizedMatrix matrix;
};

/// More than one run and one block of rows, and ragged where the format allows.
Shape shape_for(Format format) { return {1, 140, info(format).is_blockwise() ? 709 : 736}; }

/// Rows of every size, with few bits so that there are ties, and with some zeros, infinities and NaNs.
void fill(const Matrix& x, std::mt19937& random) {
  const int span = x.dtype == DType::kFloat16 ? 44 : 280;
  for (int64_t row = 0; row < x.shape.rows; ++row) {
    const int exponent = row % 2 == 0 ? 0 : static_cast<int>(random() % span) - span * 5 / 9;
    for (int64_t col = 0; col < x.shape.cols; ++col) {
      float value = std::normal_distribution<float>()(random);
      if (row % 3 == 0) value = std::round(value * 16) / 16;
      if (col / 32 % 7 == row % 29) value *= 0;
      if (row == 131 && col % 200 == 0) value = col % 400 == 0 ? NAN : -INFINITY;
      x.store(0, row, col, std::ldexp(value, exponent));
    }
  }
}

void fill(OwnedCodes& q, std::mt19937& random) {
  for (uint8_t& byte : q.bytes) byte = random();
}

template <class E>
void quantize_block(const Floats& input, const QuantizedMatrix& q, Rounding rounding, Position first) {
  const Recipe<E> recipe(rounding, q.tensor_scale.value);
  const auto for_each_segment = [&](auto function) {
    for (int64_t row = first.row; row < std::min(first.row + block_rows(q.format), q.shape.rows); ++row) {
      for (int64_t col = first.col; col < std::min(first.col + E::kBlock, q.shape.cols); col += kSegment) {
        function(recipe.rescale(load_segment(input, {0, row, col})), Position{0, row, col});
      }
    }
  };
  uint32_t peak = 0;
  for_each_segment([&](const Segment& segment, Position) { peak = std::max(peak, peak_of(segment)); });
  const ScaleChoice choice = recipe.choose(peak, [&](ScaleChoice trial) {
    float error = 0;
    for_each_segment([&](const Segment& segment, Position) { error += Recipe<E>::squared_error(segment, trial); });
    return error;
  });
  for_each_segment(
      [&](const Segment& segment, Position at) { store_codes(q, at, Recipe<E>::encode(segment, choice)); });
  q.scale<E>(0, q.block_row_of(first.row), first.col / E::kBlock) = choice.bits;
}

void check_quantize(const Floats& input, Format format, Rounding rounding, float tensor_scale) {
  const Shape shape = input.x.shape;
  const OwnedCodes expected(format, shape, tensor_scale);
  with_encoding(format, [&]<class E>(E) {
    for (int64_t row = 0; row < shape.rows; row += block_rows(format)) {
      for (int64_t col = 0; col < shape.cols; col += E::kBlock) {
        quantize_block<E>(input, expected.matrix, rounding, {0, row, col});
      }
    }
  });
  for (const cpu::Kernels* kernels : cpu::usable_kernels()) {
    const OwnedCodes q(format, shape, tensor_scale);
    cpu::quantize(input, q.matrix, rounding, {}, *kernels);
    EXPECT_TRUE(q.bytes == expected.bytes) << kernels->name << ", " << info(format).name << ", rounding "
                                           << static_cast<int>(rounding) << ", tensor scale " << tensor_scale;
  }
}

std::vector<Rounding> roundings_of(Format format) {
  using enum Rounding;
  if (info(format).is_blockwise()) return {kDefault};
  if (format == Format::kNvfp4) return {kDefault, kTorchao, kSearch};
  return {kFloor, kCeil, kEven, kRceil, format == Format::kMxfp4 ? kSearch : kRceil};
}

TEST(CpuKernels, QuantizeAsTheRecipeDoes) {
  std::mt19937 random = seeded();
  for (const Format format : kFormats) {
    for (const DType dtype : kFloatTypes) {
      const OwnedFloats x(dtype, shape_for(format));
      fill(x.matrix, random);
      for (const Rounding rounding : roundings_of(format)) {
        for (const float scale : {1.0F, 0.003F, -0x1.3p-120F}) check_quantize({x.matrix}, format, rounding, scale);
      }
    }
  }
}

TEST(CpuKernels, GateAsTheGpuDoes) {
  std::mt19937 random = seeded();
  constexpr Format kFormat = Format::kFp8_1x128;  // Its scales show every bit of a block's peak.
  for (const Gate kind : {Gate::kSilu, Gate::kGelu, Gate::kGeluTanh, Gate::kGptOss, Gate::kDeepseek}) {
    for (const DType dtype : kFloatTypes) {
      const OwnedFloats gate(dtype, shape_for(kFormat));
      const OwnedFloats up(dtype, shape_for(kFormat));
      fill(gate.matrix, random);
      fill(up.matrix, random);
      check_quantize({gate.matrix, up.matrix, {kind, 2}, true}, kFormat, Rounding::kDefault, 1);
    }
  }
}

TEST(CpuKernels, DequantizeAsExpandDoes) {
  std::mt19937 random = seeded();
  for (const Format format : kFormats) {
    for (const DType dtype : kFloatTypes) {
      OwnedCodes q(format, shape_for(format), 0.003F);
      fill(q, random);
      const Shape shape = q.matrix.shape;
      const OwnedFloats expected(dtype, shape);
      with_encoding(format, [&]<class E>(E) {
        for (Position at{}; at.row < shape.rows; ++at.row) {
          for (at.col = 0; at.col < shape.cols; at.col += kSegment) {
            const auto scale = q.matrix.scale<E>(0, q.matrix.block_row_of(at.row), at.col / E::kBlock);
            store_segment(expected.matrix, at, expand<E>({load_codes<E>(q.matrix, at), scale}, 0.003F));
          }
        }
      });
      for (const cpu::Kernels* kernels : cpu::usable_kernels()) {
        const OwnedFloats out(dtype, shape);
        cpu::dequantize(q.matrix, out.matrix, {}, *kernels);
        int wrong = 0;
        for (int64_t i = 0; i < shape.rows * shape.cols; ++i) {
          const float a = out.matrix.load(0, 0, i);
          const float b = expected.matrix.load(0, 0, i);
          wrong += bits_as<uint32_t>(a) != bits_as<uint32_t>(b) && !(std::isnan(a) && std::isnan(b));
        }
        EXPECT_EQ(wrong, 0) << kernels->name << ", " << info(format).name;
      }
    }
  }
}

/// The Python tests cover far more, but this one also runs under an emulator.
TEST(CpuKernels, MultiplyAsTheReferenceDoes) {
  std::mt19937 random = seeded();
  const auto integers = [&](Shape shape) {
    OwnedFloats x(DType::kBFloat16, shape);
    for (int64_t i = 0; i < shape.rows * shape.cols; ++i) x.matrix.store(0, 0, i, static_cast<float>(random() % 7) - 3);
    return x;
  };
  for (const Format format : kFormats) {
    const Shape shape = shape_for(format);
    const OwnedCodes w(format, shape);
    cpu::quantize({integers(shape).matrix}, w.matrix, default_rounding(format), {}, *cpu::usable_kernels().front());
    for (const int64_t m : {1, 3, 7, 70}) {
      const OwnedFloats x = integers({1, m, shape.cols});
      const auto product = [&](const cpu::Kernels* kernels) {
        OwnedFloats y(DType::kFloat32, {1, m, shape.rows});
        Problem problem;
        problem.x = x.matrix;
        problem.w = w.matrix;
        problem.output.out = y.matrix;
        cpu::multiply({&problem, 1}, kernels);
        return y;
      };
      const OwnedFloats expected = product(nullptr);
      for (const cpu::Kernels* kernels : cpu::usable_kernels()) {
        const OwnedFloats y = product(kernels);
        for (int64_t i = 0; i < m * shape.rows; ++i) {
          ASSERT_NEAR(y.matrix.load(0, 0, i), expected.matrix.load(0, 0, i), 1e-3) << kernels->name << ", " << m;
        }
      }
    }
  }
}

/// The CPU prepares weights in its own order, so nothing else runs this code without a GPU.
TEST(GpuAtoms, AreLossless) {
  std::mt19937 random = seeded();
  for (const Format format : kFormats) {
    for (const Order order : {Order::k16Bit, order_for(format, Format::kMxfp8)}) {
      const Shape shape{1, 144, 384};
      OwnedCodes q(format, shape);
      fill(q, random);
      OwnedCodes unpacked(format, shape);
      std::vector<Words> storage(PreparedLayout::of(format, shape.rows, shape.cols, order).bytes(1) / sizeof(Words));
      const auto w = PreparedMatrix::at(storage.data(), format, shape, order, {});
      with_encoding(format, [&]<class E>(E) {
        const auto for_each_share = [&](auto function) {
          for (int i = 0; i < w.layout.strips * w.layout.chunks * 32; ++i) {
            function(AtomShare{0, i / 32 / w.layout.chunks, i / 32 % w.layout.chunks, i % 32});
          }
        };
        for_each_share([&](AtomShare share) {
          Quarter<E> rows[2];
          RowSummary summaries[2];
          load_share(q.matrix, share, rows);
          pack_share(rows, w, share, summaries, [](auto& /*rows*/) { return lowering::kBare; });
        });
        for_each_share([&](AtomShare share) { unpack_share<E>(w, unpacked.matrix, share); });
      });
      // The rows of FP4 codes are padded.
      for (int64_t i = 0; i < shape.rows * q.matrix.code_strides.row; ++i) {
        if (i % q.matrix.code_strides.row >= shape.cols / info(format).codes_per_byte) q.bytes[i] = 0;
      }
      EXPECT_TRUE(unpacked.bytes == q.bytes) << info(format).name;
    }
  }
}

}  // namespace
}  // namespace blockscale

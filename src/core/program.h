// A compiled epilogue, and its interpreter. It has one accumulator, which holds as many outputs as the caller takes at
// a time, so a step is decoded once for them all.
#pragma once

#include "blockscale/epilogue.h"
#include "core/gate.h"

namespace blockscale {

constexpr int kMaxSaved = 8;

struct alignas(8) Step {
  enum class Action : uint8_t {
    kApply,          ///< with the accumulator as the first value
    kApplyReversed,  ///< as the second
    kLoad,
    kSave,
  };
  enum class Source : uint8_t { kConstant, kAux, kSaved, kAccumulator };

  Action action = Action::kApply;
  Operation operation = Operation::kAdd;
  Source source = Source::kConstant;
  uint8_t index = 0;  ///< of the aux, or of the saved value
  float constant = 0;

  bool operator==(const Step&) const = default;
};

BLOCKSCALE_HD constexpr bool is_unary(Operation operation) { return operation >= Operation::kAbs; }

BLOCKSCALE_HD constexpr bool is_activation(Operation operation) {
  return operation >= Operation::kGelu && operation <= Operation::kSilu;
}

struct Program {
  int count = 0;
  std::array<Step, kMaxEpilogueSteps> steps{};

  /// `load_aux(index, to)` fills an array like `values`.
  template <int Count, class LoadAux>
  BLOCKSCALE_HD void run(float (&values)[Count], LoadAux load_aux) const {
    // On the GPU this is in memory, and costs only the programs that use it.
    struct alignas(16) Saved {
      float value[Count];
    } saved[kMaxSaved];
    BLOCKSCALE_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      const Step step = steps[i];
      if (step.action == Step::Action::kSave) {
        for_each_index<Count>([&](int j) { saved[step.index].value[j] = values[j]; });
        continue;
      }
      if (is_unary(step.operation)) {
        apply(step.operation, values);
        continue;
      }
      float other[Count];
      if (step.source == Step::Source::kAux) {
        load_aux(step.index, other);
      } else if (step.source == Step::Source::kSaved) {
        for_each_index<Count>([&](int j) { other[j] = saved[step.index].value[j]; });
      } else {
        for_each_index<Count>(
            [&](int j) { other[j] = step.source == Step::Source::kConstant ? step.constant : values[j]; });
      }
      // The usual two come first, and their order never matters.
      if (step.operation == Operation::kMultiply) {
        for_each_index<Count>([&](int j) { values[j] *= other[j]; });
        continue;
      }
      if (step.operation == Operation::kAdd && step.action != Step::Action::kLoad) {
        for_each_index<Count>([&](int j) { values[j] += other[j]; });
        continue;
      }
      if (step.action != Step::Action::kApply) {
        for_each_index<Count>([&](int j) {
          const float first = other[j];
          other[j] = values[j];
          values[j] = first;
        });
      }
      if (step.action != Step::Action::kLoad) apply(step.operation, values, other);
    }
  }

  /// Does nothing unless the operation `is_activation`.
  template <int Count>
  BLOCKSCALE_HD static void activate(Operation operation, float (&values)[Count]) {
    const auto map = [&](auto function) { for_each_index<Count>([&](int j) { values[j] = function(values[j]); }); };
    if (operation == Operation::kGelu) return map([](float x) { return Quick::gelu(x); });
    if (!is_activation(operation)) return;
    // One copy of the code serves the other two.
    const bool is_silu = operation == Operation::kSilu;
    map([&](float x) { return x_sigmoid_of_cubic<Quick>(x, is_silu ? 1 : kGeluLinear, is_silu ? 0 : kGeluCubic); });
  }

 private:
  template <int Count>
  BLOCKSCALE_HD static void apply(Operation operation, float (&first)[Count], const float (&second)[Count]) {
    const auto map = [&](auto function) {
      for_each_index<Count>([&](int j) { first[j] = function(first[j], second[j]); });
    };
    switch (operation) {
      case Operation::kSubtract: return map([](float a, float b) { return a - b; });
      case Operation::kDivide: return map([](float a, float b) { return divide(a, b); });
      case Operation::kLess: return map([](float a, float b) { return a < b ? 1.0F : 0.0F; });
      case Operation::kLessOrEqual: return map([](float a, float b) { return a <= b ? 1.0F : 0.0F; });
      case Operation::kEqual: return map([](float a, float b) { return a == b ? 1.0F : 0.0F; });
      case Operation::kMinimum: return map([](float a, float b) { return (a < b) | (a != a) ? a : b; });
      case Operation::kMaximum: return map([](float a, float b) { return (a > b) | (a != a) ? a : b; });
      default: return map([](float a, float b) { return b != 0 ? a : -0.0F; });
    }
  }

  template <int Count>
  BLOCKSCALE_HD static void apply(Operation operation, float (&values)[Count]) {
    if (is_activation(operation)) return activate(operation, values);
#ifdef __CUDA_ARCH__
    // Every kernel holds this code, so the rest take four values at a time, and rotate the registers.
#pragma unroll 1
    for (int turn = 0; turn < Count; turn += 4) {
      float four[4] = {values[0], values[1], values[2], values[3]};
      apply_rare(operation, four);
      for_each_index<Count>([&](int j) { values[j] = j + 4 < Count ? values[(j + 4) % Count] : four[j % 4]; });
    }
#else
    apply_rare(operation, values);
#endif
  }

  template <int Count>
  BLOCKSCALE_HD static void apply_rare(Operation operation, float (&values)[Count]) {
    const auto map = [&](auto function) { for_each_index<Count>([&](int j) { values[j] = function(values[j]); }); };
    switch (operation) {
      case Operation::kAbs: return map([](float x) { return fabsf(x); });
      case Operation::kSigmoid: return map([](float x) { return x != x ? x : Quick::times_sigmoid(1, x); });
      case Operation::kTanh: return map([](float x) { return tanhf(x); });
      case Operation::kErf: return map([](float x) { return erff(x); });
      case Operation::kExp: return map([](float x) { return expf(x); });
      case Operation::kLog: return map([](float x) { return logf(x); });
      case Operation::kSqrt: return map([](float x) { return root(x); });
      case Operation::kRoundToBFloat16: return map([](float x) { return BFloat16::decode(BFloat16::cast(x)); });
      default: return map([](float x) { return Float16::decode(Float16::cast(x)); });
    }
  }

  /// On the GPU these two are within two last places, and call no subroutine.
  BLOCKSCALE_HD static float divide(float a, float b) {
#ifdef __CUDA_ARCH__
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a / b;
#endif
  }

  BLOCKSCALE_HD static float root(float x) {
#ifdef __CUDA_ARCH__
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return sqrtf(x);
#endif
  }
};

}  // namespace blockscale

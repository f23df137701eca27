#include "core/validate_ending.h"

namespace blockscale {
namespace {

constexpr std::array<const char*, kMaxAux> kAuxParts = {"[0]", "[1]", "[2]", "[3]", "[4]", "[5]"};

Program to_program(Argument argument, std::span<const int64_t> code, int aux_count) {
  const auto refuse = [&] { argument.refuse("be what compile_epilogue returned", "other code"); };
  if (code.size() > kMaxEpilogueSteps) refuse();
  Program program;
  for (const int64_t word : code) {
    const auto step = bits_as<Step>(word);
    if (step.action > Step::Action::kSave || step.operation > Operation::kRoundToFloat16 ||
        step.source > Step::Source::kAccumulator || step.index >= kMaxSaved) {
      refuse();
    }
    if (step.source == Step::Source::kAux && step.index >= aux_count) {
      Argument{argument.call, "aux"}.refuse(
          "have the " + std::to_string(step.index + 1) + " tensors that the epilogue reads", std::to_string(aux_count));
    }
    program.steps[program.count++] = step;
  }
  return program;
}

Matrix to_aux(Argument argument, const View& view, const Dims& shape, Device device) {
  require_device(argument, view, device);
  require_memory(argument, view);
  return to_matrix(argument, broadcast(argument, view, shape, "the result, "));
}

QuantizedMatrix to_quantized(const char* call, const View& codes, const OutputScales& scales, const Dims& shape,
                             const Problem& problem) {
  const Argument out{call, "out"};
  const Argument out_scale{call, "out_scale"};
  if (block_rows(scales.format) > 1)
    Argument{call, "out_format"}.refuse("be a format whose blocks are within a row", "fp8_128x128");
  if ((scales.format == Format::kNvfp4) != scales.tensor_scale.has_value()) {
    out_scale.refuse(scales.tensor_scale ? "come with nvfp4" : "be given for nvfp4, as the result is never stored",
                     scales.tensor_scale ? std::string(info(scales.format).name) : "none");
  }
  const QuantizedTensor q{codes, scales.scales, scales.format};
  storage_for(out, shape, q.format, q.scale_layout);
  require_sizes(out, logical_shape(out, q), shape);
  require_device(out, codes, problem.device);
  QuantizedMatrix matrix = to_matrix(out, q);
  require_writable(out[".data"], codes);
  require_writable(out[".scales"], q.scales);
  require_apart(out[".scales"], q.scales, codes, "out.data");
  matrix.tensor_scale =
      to_factor(out_scale, scales.tensor_scale.value_or(1.0F), with_group_axis(shape, problem.groups), problem.device);
  require_divisor(out_scale, matrix.tensor_scale);
  return matrix;
}

}  // namespace

void add_output(Problem& problem, const char* call, const View& out, const Dims& shape, const LinearOptions& options) {
  Matrix& sums = problem.output.out;
  const auto count_groups = [&](Shape& own) { own.batch = problem.groups.exist() ? problem.groups.count : own.batch; };
  if (options.epilogue.empty() && options.aux.empty() && !options.gate && !options.gate_limit && !options.out_scales) {
    sums = to_output({call, "out"}, out, shape, problem.device);
    return count_groups(sums.shape);
  }

  Ending& ending = *(problem.ending = std::make_shared<Ending>());
  problem.output.ending = &ending;
  ending.gating = to_gating(call, options.gate.value_or(Gate::kSilu), options.gate_limit);
  ending.is_gated = options.gate.has_value();
  Dims result = shape;
  if (ending.is_gated) {
    if (shape[-1] % 2 != 0)
      Argument{call, "w"}.refuse("have an even number of rows for a gate", std::to_string(shape[-1]));
    result[-1] /= 2;
  }

  ending.is_quantized = options.out_scales.has_value();
  if (options.out_scales) {
    ending.quantized = to_quantized(call, out, *options.out_scales, result, problem);
    ending.out = {nullptr, DType::kBFloat16, ending.quantized.shape, {}};
  } else {
    ending.out = to_output({call, "out"}, out, result, problem.device);
  }
  count_groups(ending.out.shape);
  sums = ending.out;
  sums.shape.cols = shape[-1];
  if (ending.is_gated) sums = {nullptr, sums.dtype, sums.shape, {}};

  if (options.aux.size() > kMaxAux) {
    Argument{call, "aux"}.refuse("have at most " + std::to_string(kMaxAux) + " tensors",
                                 std::to_string(options.aux.size()));
  }
  for (const View& view : options.aux) {
    ending.aux[ending.aux_count] = to_aux({call, "aux", kAuxParts[ending.aux_count]}, view,
                                          with_group_axis(result, problem.groups), problem.device);
    ++ending.aux_count;
  }
  ending.program = to_program({call, "epilogue"}, options.epilogue, ending.aux_count);
}

void require_outputs_apart(const char* call, const Inputs& inputs, const View& out, const LinearOptions& options) {
  const Argument argument{call, "out"};
  inputs.require_apart_from(argument, out, [&](const View& input) {
    const bool is_aux = std::ranges::any_of(options.aux, [&](const View& aux) { return &aux == &input; });
    return is_aux && input == out;
  });
  if (options.out_scales) inputs.require_apart_from(argument[".scales"], options.out_scales->scales);
}

}  // namespace blockscale

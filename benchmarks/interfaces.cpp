// The C++ column of interfaces.py, which runs it: interfaces DEVICE VALUES N K E TOP_K H I COPIES ROWS...
// VALUES is a file of bf16 values, which every float operand repeats. Each line printed is a case, its rows, the
// microseconds of a call in a graph and eagerly, and the last bytes of its output.
#include <blockscale/blockscale.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <functional>
#include <iostream>
#include <iterator>
#include <memory>
#include <string>
#include <vector>

namespace bs = blockscale;
using bs::DType;
using bs::Format;

namespace {

constexpr int kRuns = 5;
constexpr int64_t kPrintedBytes = 128;
constexpr int64_t kFewRows = 16;
constexpr int64_t kLapsOfFewRows = 10;
constexpr int64_t kGroupMultiple = 128;
constexpr float kNvfp4Scale = 1.0F / 128;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

int64_t bytes_of(DType dtype, const bs::Dims& sizes) {
  return sizes.product() * (dtype == DType::kUInt8 ? 1 : dtype == DType::kBFloat16 ? 2 : 4);
}

/// Owns the operands, and times calls on them.
class Bench {
 public:
  Bench(bs::Device device, const std::string& path) : device_(device) {
    std::ifstream file(path, std::ios::binary);
    const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
    if (bytes.empty()) throw std::runtime_error("could not read any values from " + path);
    if (device.is_cuda()) check(cudaStreamCreate(&stream_));
    values_ = upload(bytes, DType::kUInt8, {std::ssize(bytes)});
  }

  cudaStream_t stream() const { return stream_; }

  bs::View empty(DType dtype, const bs::Dims& sizes) {
    const int64_t bytes = std::max<int64_t>(bytes_of(dtype, sizes), 1);
    void* data = nullptr;
    if (device_.is_cuda()) {
      check(cudaMalloc(&data, bytes));
      owned_.emplace_back(data, cudaFree);
    } else {
      data = owned_.emplace_back(std::make_shared<std::byte[]>(bytes)).get();  // NOLINT(*-avoid-c-arrays)
    }
    return bs::View::contiguous(data, dtype, sizes, device_);
  }

  template <class T>
  bs::View upload(const std::vector<T>& values, DType dtype, const bs::Dims& sizes) {
    const bs::View view = empty(dtype, sizes);
    copy(view.data, values.data(), bytes_of(dtype, sizes));
    return view;
  }

  bs::View floats(const bs::Dims& sizes) {
    const bs::View view = empty(DType::kBFloat16, sizes);
    const int64_t bytes = bytes_of(view.dtype, sizes);
    for (int64_t at = 0; at < bytes; at += values_.sizes[0])
      copy(static_cast<char*>(view.data) + at, values_.data, std::min(values_.sizes[0], bytes - at));
    return view;
  }

  bs::QuantizedTensor quantized(const bs::View& x, Format format) {
    const bs::Storage sizes = bs::storage_for(x.sizes, format);
    const bs::QuantizedTensor q{.data = empty(DType::kUInt8, sizes.data),
                                .scales = empty(sizes.scale_dtype, sizes.scales),
                                .format = format,
                                .tensor_scale = format == Format::kNvfp4 ? kNvfp4Scale : 1.0F};
    bs::quantize(x, q, bs::Rounding::kDefault, stream_);
    return q;
  }

  std::vector<bs::Weight> prepared(const bs::Dims& shape, Format format, int64_t copies) {
    const bs::QuantizedTensor q = quantized(floats(shape), format);
    std::vector<bs::Weight> weights(copies);
    for (bs::Weight& w : weights) w = bs::prepare(q, scratch(bs::prepared_bytes(shape, format)), stream_);
    return weights;
  }

  bs::View scratch(int64_t bytes) { return empty(DType::kUInt8, {bytes}); }

  /// `groups` nearly equal runs of whole `multiple`s of `length`.
  bs::View offsets(int64_t length, int64_t groups, int64_t multiple) {
    std::vector<int32_t> starts(groups + 1);
    for (int64_t e = 0; e <= groups; ++e) starts[e] = static_cast<int32_t>(length / multiple * e / groups * multiple);
    return upload(starts, DType::kInt32, {groups + 1});
  }

  /// `call` takes the copy of the operands to use.
  void report(const char* name, int64_t rows, int64_t copies, const bs::View& out,
              const std::function<void(int64_t)>& call) {
    const int64_t calls = copies * (rows <= kFewRows ? kLapsOfFewRows : 1);
    const auto all = [&] {
      for (int64_t i = 0; i < calls; ++i) call(i % copies);
    };
    const double eager = microseconds(all);
    const double graph = device_.is_cuda() ? in_graph(all) : eager;
    std::cout << name << ' ' << rows << ' ' << graph / static_cast<double>(calls) << ' '
              << eager / static_cast<double>(calls);
    std::vector<uint8_t> last(kPrintedBytes);
    copy(last.data(), static_cast<char*>(out.data) + bytes_of(out.dtype, out.sizes) - kPrintedBytes, kPrintedBytes);
    for (const int byte : last) std::cout << ' ' << byte;
    std::cout << '\n';
  }

 private:
  void copy(void* to, const void* from, int64_t bytes) const {
    if (device_.is_cuda()) {
      check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));  // Ordered with `stream_`, which is a blocking one.
    } else {
      std::memcpy(to, from, bytes);
    }
  }

  double microseconds(const std::function<void()>& work) const {
    std::vector<double> times(kRuns);
    for (double& time : times) {
      const auto start = std::chrono::steady_clock::now();
      work();
      if (device_.is_cuda()) check(cudaStreamSynchronize(stream_));
      time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
    }
    std::ranges::sort(times);
    return times[kRuns / 2];
  }

  double in_graph(const std::function<void()>& work) const {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    work();
    check(cudaStreamEndCapture(stream_, &graph));
    check(cudaGraphInstantiate(&replay, graph));
    const double time = microseconds([&] {
      for (int i = 0; i < kRuns; ++i) check(cudaGraphLaunch(replay, stream_));
    });
    check(cudaGraphExecDestroy(replay));
    check(cudaGraphDestroy(graph));
    return time / kRuns;
  }

  bs::Device device_;
  cudaStream_t stream_ = nullptr;
  std::vector<std::shared_ptr<void>> owned_;
  bs::View values_;
};

struct Sizes {
  int64_t n, k, experts, top_k, hidden, intermediate, copies;
};

void dense(Bench& bench, const Sizes& s, const std::vector<int64_t>& row_counts) {
  const std::vector<bs::Weight> w = bench.prepared({s.n, s.k}, Format::kNvfp4, s.copies);
  for (const int64_t m : row_counts) {
    std::vector<bs::View> x(s.copies);
    std::vector<bs::QuantizedTensor> q(s.copies);
    for (int64_t i = 0; i < s.copies; ++i) q[i] = bench.quantized(x[i] = bench.floats({m, s.k}), Format::kMxfp8);
    const bs::View y = bench.empty(DType::kBFloat16, {m, s.n});
    const bs::View values = bench.empty(DType::kBFloat16, {m, s.k});
    const bs::LinearOptions options{.workspace = bench.scratch(bs::workspace_bytes(x[0], w[0], y))};
    bench.report("linear", m, s.copies, y, [&](int64_t i) { bs::linear(x[0], w[i], y, options, bench.stream()); });
    bench.report("quantize", m, s.copies, q[0].data,
                 [&](int64_t i) { bs::quantize(x[i], q[0], bs::Rounding::kDefault, bench.stream()); });
    bench.report("dequantize", m, s.copies, values, [&](int64_t i) { bs::dequantize(q[i], values, bench.stream()); });
  }
}

void experts(Bench& bench, const Sizes& s, const std::vector<int64_t>& token_counts) {
  const int64_t n = 2 * s.intermediate;
  const std::vector<bs::Weight> gate_up = bench.prepared({s.experts, n, s.hidden}, Format::kMxfp4, s.copies);
  const std::vector<bs::Weight> down = bench.prepared({s.experts, s.hidden, s.intermediate}, Format::kMxfp4, s.copies);
  for (const int64_t tokens : token_counts) {
    const int64_t rows = tokens * s.top_k;
    const bs::View sorted = bench.floats({rows, s.hidden});
    const bs::View h = bench.empty(DType::kBFloat16, {rows, n});
    bs::LinearOptions options{.offsets = bench.offsets(rows, s.experts, 1)};
    options.workspace = bench.scratch(bs::workspace_bytes(sorted, gate_up[0], h, options));
    bench.report("grouped_linear", tokens, s.copies, h,
                 [&](int64_t i) { bs::grouped_linear(sorted, gate_up[i], h, options, bench.stream()); });

    std::vector<int32_t> ids(rows);
    for (int64_t row = 0; row < rows; ++row) ids[row] = static_cast<int32_t>(row % s.experts);
    const bs::TopK top_k{bench.upload(ids, DType::kInt32, {tokens, s.top_k}), bench.floats({tokens, s.top_k})};
    const auto layer = [&](int64_t i) { return bs::MoeLayer{.gate_up = {gate_up[i]}, .down = {down[i]}}; };
    const bs::View x = bench.floats({tokens, s.hidden});
    const bs::View y = bench.empty(DType::kBFloat16, x.sizes);
    const bs::View workspace = bench.scratch(bs::moe_workspace_bytes(x, layer(0), top_k, y));
    bench.report("moe", tokens, s.copies, y,
                 [&](int64_t i) { bs::moe(x, layer(i), top_k, y, workspace, bench.stream()); });

    const int64_t length = (rows + kGroupMultiple - 1) / kGroupMultiple * kGroupMultiple;
    const bs::QuantizedTensor a = bench.quantized(bench.floats({n, length}), Format::kMxfp8);
    const bs::QuantizedTensor b = bench.quantized(bench.floats({s.hidden, length}), Format::kMxfp8);
    const bs::View groups = bench.offsets(length, s.experts, kGroupMultiple);
    const bs::View gradient = bench.empty(DType::kBFloat16, {s.experts, n, s.hidden});
    const bs::View scratch = bench.scratch(bs::grouped_wgrad_workspace_bytes(a, b, groups, gradient));
    bench.report("grouped_wgrad", tokens, 1, gradient,
                 [&](int64_t) { bs::grouped_wgrad(a, b, groups, gradient, scratch, bench.stream()); });
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 10) throw std::runtime_error("usage: interfaces DEVICE VALUES N K E TOP_K H I COPIES ROWS...");
  std::vector<int64_t> v;
  for (const std::string& word : std::span(words).subspan(2)) v.push_back(std::stoll(word));
  const Sizes sizes{v[0], v[1], v[2], v[3], v[4], v[5], v[6]};
  const std::vector<int64_t> rows(v.begin() + 7, v.end());
  Bench bench(words[0] == "cuda" ? bs::Device::cuda() : bs::Device::cpu(), words[1]);
  dense(bench, sizes, rows);
  experts(bench, sizes, rows);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

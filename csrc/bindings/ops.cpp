// The ops under torch.ops.vllm_ascend_vit_cpu: each checks its arguments, then hands them to a kernel.
// Their contracts are in vllm_ascend_vit/ops/reference.py.
//
// Every check comes before parallel_for, because torch 2.10 and 2.11 lose the message of an error thrown inside it.
#include <Python.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <limits>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "../kernels/attention_tasks.h"
#include "argument.h"

namespace vit {
namespace {

constexpr int64_t kAny = Argument::kAny;
// Waking a thread costs about as much as a pass over this many elements.
constexpr int64_t kElementsPerThread = 1 << 16;

std::atomic<const InstructionSet*> active_set = &instruction_sets().front();

std::vector<std::string> instruction_set_names() {
  std::vector<std::string> names;
  for (const InstructionSet& set : instruction_sets()) names.emplace_back(set.name);
  return names;
}

// For the whole process. Returns the set that was in use.
std::string use_instruction_set(std::string name) {
  std::string names;
  for (const InstructionSet& set : instruction_sets()) {
    if (name == set.name) return active_set.exchange(&set)->name;
    names += (names.empty() ? "" : ", ") + std::string(set.name);
  }
  fail("this CPU cannot run the instruction set '", name, "'; it can run ", names);
}

template <class Args>
void run_rows(void (*Kernels::*op)(const Args&, int64_t, int64_t), const Args& args, int64_t rows,
              int64_t row_elements) {
  if (rows == 0 || row_elements == 0) return;
  const auto kernel = active_set.load()->kernels->*op;
  const int64_t grain = std::max<int64_t>(kElementsPerThread / row_elements, 1);
  if (rows < 2 * grain) return kernel(args, 0, rows);
  torch::stable::parallel_for(0, rows, grain, [&](int64_t begin, int64_t end) { kernel(args, begin, end); });
}

void require_eps(double eps) { require(eps >= 0, "eps must not be negative, got ", eps); }

// The kernel gets a copy of the positions, so the rows that it reads are the ones that were checked.
std::vector<std::array<int64_t, 3>> checked_positions(const Argument& positions, int64_t tokens, int64_t table_rows) {
  positions.require_type({ScalarType::Long, ScalarType::Int});
  const bool one_row = positions.rank() == 1;
  one_row ? positions.require_shape("[tokens]", {tokens}) : positions.require_shape("[3, tokens]", {3, tokens});
  const int64_t axis_stride = one_row ? 0 : positions.stride(0), token_stride = positions.stride(one_row ? 0 : 1);

  std::vector<std::array<int64_t, 3>> checked(tokens);
  for (int64_t token = 0; token < tokens; ++token) {
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t offset = axis * axis_stride + token * token_stride;
      const int64_t position = positions.type() == ScalarType::Long
                                   ? static_cast<const int64_t*>(positions.data())[offset]
                                   : static_cast<const int32_t*>(positions.data())[offset];
      require(position >= 0 && position < table_rows, "position ", position, " of token ", token,
              " is outside cos_sin_cache, which has ", table_rows, " rows");
      checked[token][axis] = position;
    }
  }
  return checked;
}

std::array<int64_t, 3> checked_sections(const std::vector<int64_t>& sections, int64_t half) {
  const auto fits = [&](int64_t count) { return count >= 0 && count <= half; };
  require(
      sections.size() == 3 && std::ranges::all_of(sections, fits) && sections[0] + sections[1] + sections[2] == half,
      "sections must be three counts that add up to ", half, ", half the rotary size, got ", List{sections});
  return {sections[0], sections[1], sections[2]};
}

Argument as_heads(Argument x, int64_t tokens, int64_t head_size) {
  if (x.rank() == 2) x.split_heads(head_size);
  x.require_shape("[tokens, heads, head_size]", {tokens, kAny, head_size});
  return x;
}

template <bool InPlace>
auto mrope(const Tensor& positions_tensor, const Tensor& query_tensor, const Tensor& key_tensor,
           const Tensor& table_tensor, int64_t head_size, const std::vector<int64_t>& sections, bool interleaved,
           const std::optional<Tensor>& q_norm_weight, const std::optional<Tensor>& k_norm_weight,
           double norm_weight_offset, double eps) -> std::conditional_t<InPlace, void, std::tuple<Tensor, Tensor>> {
  constexpr Access access = InPlace ? Access::kWrite : Access::kRead;
  const Argument query("query", query_tensor, access), key("key", key_tensor, access);
  const Argument positions("positions", positions_tensor), table("cos_sin_cache", table_tensor);

  require(head_size > 0, "head_size must be positive, got ", head_size);
  require_eps(eps);
  const Argument query_heads = as_heads(query, kAny, head_size);
  const int64_t tokens = query.size(0);
  const Argument key_heads = as_heads(key, tokens, head_size);
  MropeOperand query_operand{.in = query_heads.input<3>(), .heads = query_heads.size(1)};
  key.require_type({query.type()});
  MropeOperand key_operand{.in = key_heads.input<3>(), .heads = key_heads.size(1)};
  if (InPlace) query.require_apart_from(key);

  const auto require_constant = [&](const Argument& constant) {
    constant.require_type({query.type(), ScalarType::Float});
    if (InPlace) query.require_apart_from(constant), key.require_apart_from(constant);
  };
  const auto norm_weight = [&](const char* name, const std::optional<Tensor>& tensor) {
    if (!tensor) return Input<1>{};
    const Argument weight(name, *tensor);
    weight.require_shape("[head_size]", {head_size});
    require_constant(weight);
    return weight.input<1>();
  };
  query_operand.norm_weight = norm_weight("q_norm_weight", q_norm_weight);
  key_operand.norm_weight = norm_weight("k_norm_weight", k_norm_weight);

  table.require_shape("[positions, rotary_size]", {kAny, kAny});
  require_constant(table);
  const int64_t rotary_size = table.size(1), half = rotary_size / 2;
  require(rotary_size > 0 && rotary_size % 2 == 0 && rotary_size <= head_size,
          "cos_sin_cache's width must be even and from 2 to head_size ", head_size, ", got ", rotary_size);
  const auto token_positions = checked_positions(positions, tokens, table.size(0));

  MropeArgs args{
      .positions = token_positions.data(),
      .operands = {query_operand, key_operand},
      .table = table.input<2>(),
      .head_size = head_size,
      .rotary_size = rotary_size,
      .sections = positions.rank() == 1 ? std::array<int64_t, 3>{half, 0, 0} : checked_sections(sections, half),
      .interleaved = interleaved,
      .norm_weight_offset = static_cast<float>(norm_weight_offset),
      .eps = static_cast<float>(eps),
  };
  const auto run = [&](const Argument& query_out, const Argument& key_out) {
    args.operands[0].out = query_out.output<3>();
    args.operands[1].out = key_out.output<3>();
    run_rows(&Kernels::mrope, args, tokens, (query_operand.heads + key_operand.heads) * head_size);
  };
  if constexpr (InPlace) {
    run(query_heads, key_heads);
  } else {
    Tensor query_out = query.new_contiguous(), key_out = key.new_contiguous();
    run(as_heads({"query", query_out, Access::kWrite}, tokens, head_size),
        as_heads({"key", key_out, Access::kWrite}, tokens, head_size));
    return {std::move(query_out), std::move(key_out)};
  }
}

void rotary_pack(const Tensor& qkv_tensor, const Tensor& cos_sin_tensor, const Tensor& out_tensor) {
  const Argument out("out", out_tensor, Access::kWrite), qkv("qkv", qkv_tensor), cos_sin("cos_sin", cos_sin_tensor);

  qkv.require_shape("[patches, 3, heads, size]", {kAny, 3, kAny, kAny});
  const int64_t patches = qkv.size(0), heads = qkv.size(2), size = qkv.size(3);
  require(size > 0 && size % 2 == 0, "qkv's head size must be even and positive, got ", size);
  cos_sin.require_shape("[patches, size]", {patches, size});
  cos_sin.require_type({ScalarType::Float});
  out.require_shape("[windows, patches, 3, window_heads, padded_size]", {kAny, patches, 3, kAny, kAny});
  out.require_type({qkv.type()});
  const int64_t windows = out.size(0), window_heads = out.size(3), padded_size = out.size(4);
  require(window_heads <= heads, "out has ", window_heads, " heads a window, but qkv has only ", heads);
  require(padded_size >= size, "out's head size ", padded_size, " is less than qkv's ", size);
  out.require_apart_from(qkv);
  out.require_apart_from(cos_sin);

  const RotaryPackArgs args{
      .qkv = qkv.input<4>(),
      .cos_sin = cos_sin.input<2>(),
      .out = out.output<5>(),
      .heads = heads,
      .size = size,
      .windows = windows,
      .window_heads = window_heads,
      .padded_size = padded_size,
  };
  run_rows(&Kernels::rotary_pack, args, patches, windows * 3 * window_heads * padded_size);
}

Tensor add_norm(const Tensor& residual_tensor, const Tensor& delta_tensor, const Tensor& weight_tensor,
                const std::optional<Argument>& bias, double eps) {
  const Argument residual("residual", residual_tensor, Access::kWrite), delta("delta", delta_tensor);
  const Argument weight("weight", weight_tensor);

  residual.require_shape("[patches, width]", {kAny, kAny});
  const int64_t patches = residual.size(0), width = residual.size(1);
  delta.require_shape("[patches, width]", {patches, width});
  delta.require_type({residual.type()});
  weight.require_shape("[width]", {width});
  weight.require_type({residual.type(), ScalarType::Float});
  if (bias) {
    bias->require_shape("[width]", {width});
    bias->require_type({weight.type()});
    residual.require_apart_from(*bias);
  }
  require_eps(eps);
  for (const Argument* input : {&delta, &weight}) residual.require_apart_from(*input);

  Tensor out = residual.new_contiguous();
  const AddLayerNormArgs args{
      .residual = residual.output<2>(),
      .delta = delta.input<2>(),
      .weight = weight.input<1>(),
      .bias = bias ? bias->input<1>() : Input<1>{},
      .out = Argument("out", out, Access::kWrite).output<2>(),
      .width = width,
      .eps = static_cast<float>(eps),
  };
  run_rows(&Kernels::add_layer_norm, args, patches, width);
  return out;
}

Tensor add_layer_norm(const Tensor& residual, const Tensor& delta, const Tensor& weight, const Tensor& bias,
                      double eps) {
  return add_norm(residual, delta, weight, Argument("bias", bias), eps);
}

Tensor add_rms_norm(const Tensor& residual, const Tensor& delta, const Tensor& weight, double eps) {
  return add_norm(residual, delta, weight, std::nullopt, eps);
}

void gelu(const Tensor& x_tensor) {
  const Argument x("x", x_tensor, Access::kWrite);
  x.require_shape("[patches, width]", {kAny, kAny});
  run_rows(&Kernels::gelu, GeluArgs{x.output<2>(), x.size(1)}, x.size(0), x.size(1));
}

void require_lengths(const char* name, const std::vector<int64_t>& lengths, int64_t least, const Argument& tensor) {
  const int64_t rows = tensor.size(0);
  int64_t total = 0;
  for (int64_t length : lengths) {
    require(length >= least, name, " must each be at least ", least, ", got ", length);
    require(!__builtin_add_overflow(total, length, &total), name, " overflow when ", length, " is added");
  }
  require(total == rows, name, " add up to ", total, ", but ", tensor.name(), " has ", rows, " rows");
}

void attention(const Tensor& query_tensor, const Tensor& key_tensor, const Tensor& value_tensor,
               const std::vector<int64_t>& query_lengths, const std::vector<int64_t>& key_lengths, double scale,
               const Tensor& out_tensor) {
  const InstructionSet& set = *active_set.load();
  require(set.kernels->attention, "attention needs the instruction set avx512_bf16, but the one in use is ", set.name);
  const Argument out("out", out_tensor, Access::kWrite);
  const Argument query("query", query_tensor), key("key", key_tensor), value("value", value_tensor);

  query.require_shape("[queries, heads, size]", {kAny, kAny, kAny});
  const int64_t heads = query.size(1), size = query.size(2);
  key.require_shape("[keys, heads, size]", {kAny, heads, size});
  value.require_shape("[keys, heads, size]", {key.size(0), heads, size});
  out.require_shape("[queries, heads, out_size]", {query.size(0), heads, kAny});
  require(out.size(2) <= size, "out's head size ", out.size(2), " is more than value's ", size);
  for (const Argument* x : {&query, &key, &value, &out}) x->require_type({ScalarType::BFloat16});
  for (const Argument* input : {&query, &key, &value}) out.require_apart_from(*input);
  require(query_lengths.size() == key_lengths.size(), "query_lengths has ", query_lengths.size(),
          " frames, but key_lengths has ", key_lengths.size());
  require_lengths("query_lengths", query_lengths, 0, query);
  require_lengths("key_lengths", key_lengths, 1, key);
  require(scale >= std::numeric_limits<float>::min() && scale <= std::numeric_limits<float>::max() / 2,
          "scale must be positive and finite in float32, got ", scale);

  const AttentionArgs args{
      .query = query.input<3>(),
      .key = key.input<3>(),
      .value = value.input<3>(),
      .out = out.output<3>(),
      .size = size,
      .out_size = out.size(2),
      .scale = static_cast<float>(scale),
  };
  if (out.empty()) return;
  AttentionTasks tasks(query_lengths, key_lengths, heads, torch::stable::get_num_threads());
  torch::stable::parallel_for(0, tasks.threads(), 1, [&](int64_t, int64_t) { set.kernels->attention(args, tasks); });
}

ResizeAxis resize_axis(const Argument& starts, const Argument& weights, int64_t shift, int64_t first, int64_t count) {
  starts.require_type({ScalarType::Int});
  weights.require_type({ScalarType::Short});
  starts.require_shape("[size]", {kAny});
  weights.require_shape("[size, taps]", {starts.size(0), kAny});
  const int64_t size = starts.size(0), taps = weights.size(1);
  require(!weights.empty() && (taps == 1 || taps % 2 == 0), weights.name(), " must have one tap or an even number");
  require(starts.stride(0) == 1 && weights.stride(0) == taps && weights.stride(1) == 1, starts.name(), " and ",
          weights.name(), " must be contiguous");
  require(shift >= 1 && shift <= 22, "a shift must be from 1 to 22, got ", shift);
  const std::span values(static_cast<const int32_t*>(starts.data()), size);
  require(std::ranges::is_sorted(values) && values.front() >= first && values.back() - first < count, starts.name(),
          " must ascend, inside the source");
  return {values.data(), static_cast<const int16_t*>(weights.data()), size, taps, static_cast<int>(shift)};
}

// On the calling thread: media/cutting.py has a pool of its own, and holds the contract.
void resize_patches(Tensor source_tensor, int64_t first_row, Tensor x_starts, Tensor x_weights, int64_t x_shift,
                    Tensor y_starts, Tensor y_weights, int64_t y_shift, int64_t merge, Tensor out_tensor) {
  const Argument source("source", source_tensor), out("out", out_tensor, Access::kWrite);
  source.require_type({ScalarType::Byte});
  out.require_type({ScalarType::Byte});
  source.require_shape("[height, width, 3 or 4]", {kAny, kAny, kAny});
  const int64_t height = source.size(0), width = source.size(1), pixel_size = source.size(2);
  require(
      (pixel_size == 3 || pixel_size == 4) && source.stride(2) == 1 && (width == 1 || source.stride(1) == pixel_size),
      "source must have dense rows of 3 or 4 bytes a pixel");
  require(first_row >= 0, "first_row must not be negative, got ", first_row);
  const ResizeAxis across = resize_axis({"x_starts", x_starts}, {"x_weights", x_weights}, x_shift, 0, width);
  const ResizeAxis down = resize_axis({"y_starts", y_starts}, {"y_weights", y_weights}, y_shift, first_row, height);

  out.require_shape("[patches, 3, side, side]", {kAny, 3, kAny, kAny});
  const int64_t side = out.size(2);
  require(side > 0 && merge > 0 && merge <= across.size && across.size % (side * merge) == 0 &&
              down.size % (side * merge) == 0,
          "the resized picture must be whole tokens");
  out.require_shape("[patches, 3, side, side]", {across.size / side * (down.size / side), 3, side, side});
  require(side == 1 || (out.stride(2) == side && out.stride(3) == 1), "out must have dense patches");
  out.require_apart_from(source);
  active_set.load()->kernels->resize_into_patches({
      .source = static_cast<const uint8_t*>(source.data()),
      .height = height,
      .width = width,
      .pixel_size = pixel_size,
      .row_stride = source.stride(0),
      .first_row = first_row,
      .across = across,
      .down = down,
      .out = static_cast<uint8_t*>(const_cast<void*>(out.data())),
      .patch_stride = out.stride(0),
      .channel_stride = out.stride(1),
      .side = side,
      .merge = merge,
  });
}

}  // namespace

#define MROPE_SETTINGS                                                                             \
  "Tensor cos_sin_cache, int head_size, int[] sections, bool interleaved, Tensor? q_norm_weight, " \
  "Tensor? k_norm_weight, float norm_weight_offset, float eps"

STABLE_TORCH_LIBRARY(vllm_ascend_vit_cpu, library) {
  library.def("mrope(Tensor positions, Tensor query, Tensor key, " MROPE_SETTINGS ") -> (Tensor, Tensor)");
  library.def("mrope_(Tensor positions, Tensor(a!) query, Tensor(b!) key, " MROPE_SETTINGS ") -> ()");
  library.def("rotary_pack(Tensor qkv, Tensor cos_sin, Tensor(a!) out) -> ()");
  library.def("add_layer_norm(Tensor(a!) residual, Tensor delta, Tensor weight, Tensor bias, float eps) -> Tensor");
  library.def("add_rms_norm(Tensor(a!) residual, Tensor delta, Tensor weight, float eps) -> Tensor");
  library.def("gelu_(Tensor(a!) x) -> ()");
  library.def(
      "attention(Tensor query, Tensor key, Tensor value, int[] query_lengths, int[] key_lengths, float scale, "
      "Tensor(a!) out) -> ()");
  library.def(
      "resize_into_patches(Tensor source, int first_row, Tensor x_starts, Tensor x_weights, int x_shift, "
      "Tensor y_starts, Tensor y_weights, int y_shift, int merge, Tensor(a!) out) -> ()");
  library.def("instruction_sets() -> str[]");
  library.def("use_instruction_set(str name) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(vllm_ascend_vit_cpu, CPU, library) {
  library.impl("mrope", TORCH_BOX(&mrope<false>));
  library.impl("mrope_", TORCH_BOX(&mrope<true>));
  library.impl("rotary_pack", TORCH_BOX(&rotary_pack));
  library.impl("add_layer_norm", TORCH_BOX(&add_layer_norm));
  library.impl("add_rms_norm", TORCH_BOX(&add_rms_norm));
  library.impl("gelu_", TORCH_BOX(&gelu));
  library.impl("attention", TORCH_BOX(&attention));
  library.impl("resize_into_patches", TORCH_BOX(&resize_patches));
}

// These take no tensor, so there is no device to dispatch on.
STABLE_TORCH_LIBRARY_IMPL(vllm_ascend_vit_cpu, CompositeExplicitAutograd, library) {
  library.impl("instruction_sets", TORCH_BOX(&instruction_set_names));
  library.impl("use_instruction_set", TORCH_BOX(&use_instruction_set));
}

}  // namespace vit

// The module is empty: importing it loads the library, which registers the ops.
PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C"};
  return PyModule_Create(&module);
}

// The op onnxpad::Pad, as onnxruntime sees it.
#include <atomic>
#include <cstdlib>
#include <deque>
#include <iterator>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "cuda_pad.h"
#include "ort_abi.h"
#include "plan.h"

namespace onnxpad {
namespace {

using abi::Api;
using abi::Status;
using ShapeOwner = std::unique_ptr<abi::ShapeInfo, void(ONNXPAD_CALL*)(abi::ShapeInfo*)>;

constexpr size_t kMostPlans = 16;

struct Failure {
  Status status;
};

void check(Status status) {
  if (status) throw Failure{status};
}

// No exception may cross into onnxruntime.
template <class Work>
Status guarded(const Api& api, Work work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const Failure& failure) {
    return failure.status;
  } catch (const std::invalid_argument& error) {
    return api.CreateStatus(abi::kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return api.CreateStatus(abi::kFail, error.what());
  }
}

// An optional input that is left out has no type.
struct Input {
  Input(const Api& api, abi::Context* context, size_t index) {
    size_t count = 0;
    const OrtValue* value = nullptr;
    check(api.KernelContext_GetInputCount(context, &count));
    if (index < count) check(api.KernelContext_GetInput(context, index, &value));
    if (!value) return;
    abi::ShapeInfo* info = nullptr;
    check(api.GetTensorTypeAndShape(value, &info));
    const ShapeOwner owner(info, api.ReleaseTensorTypeAndShapeInfo);
    check(api.GetTensorElementType(info, &type));
    check(api.GetDimensionsCount(info, &count));
    shape.resize(count);
    check(api.GetDimensions(info, shape.data(), count));
    const bool is_listed = static_cast<size_t>(type) < std::size(abi::kElementBytes);
    element_bytes = is_listed ? abi::kElementBytes[type] : 0;
    if (element_bytes) check(api.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  }

  abi::ElementType type = abi::kAnyType;
  int element_bytes = 0;
  std::vector<int64_t> shape;
  void* data = nullptr;
};

Mode read_mode(const Api& api, const OrtKernelInfo* info) {
  size_t size = 0;
  if (Status absent = api.KernelInfoGetAttribute_string(info, "mode", nullptr, &size)) {
    api.ReleaseStatus(absent);
    return Mode::kConstant;
  }
  std::string name(size, '\0');
  check(api.KernelInfoGetAttribute_string(info, "mode", name.data(), &size));
  return parse_mode(name.substr(0, size - 1));
}

// One node of one session. Runs of that session may overlap.
class Kernel {
 public:
  Kernel(const Api& api, Mode mode) : api(api), mode_(mode), isa_(choose_isa()) {}

  template <bool kCuda>
  void compute(abi::Context* context) {
    const Input x(api, context, 0), amounts(api, context, 1), fill(api, context, 2);
    if (amounts.type != abi::kInt64 || amounts.shape.size() != 1) {
      throw std::invalid_argument("the amounts must be a vector of int64");
    }
    const auto is_one = [](int64_t size) { return size == 1; };
    if (fill.type != abi::kAnyType &&
        (fill.type != x.type || !std::all_of(fill.shape.begin(), fill.shape.end(), is_one))) {
      throw std::invalid_argument("the fill must be one element of the input's type");
    }
    const auto* first = static_cast<const int64_t*>(amounts.data);
    const auto plan = plan_for(x, {first, first + amounts.shape[0]});
    const std::vector<int64_t>& shape = plan->geometry().output_shape;
    OrtValue* output = nullptr;
    void* y = nullptr;
    check(api.KernelContext_GetOutput(context, 0, shape.data(), shape.size(), &output));
    if (!output || plan->geometry().output_elements == 0) return;
    check(api.GetTensorMutableData(output, &y));
    if constexpr (kCuda) {
      void* stream = nullptr;
      check(api.KernelContext_GetGPUComputeStream(context, &stream));
      launch_on_cuda(plan->geometry(), x.data, y, fill.data, stream);
    } else {
      const auto parts = plan->most_parts();
      auto write = [&](size_t part) { plan->write(x.data, y, fill.data, part, parts); };
      const auto call = [](void* work, size_t part) {
        (*static_cast<decltype(write)*>(work))(part);
      };
      parts == 1 ? write(0) : check(api.KernelContext_ParallelFor(context, call, parts, 0, &write));
    }
  }

  const Api api;

 private:
  struct Planned {
    std::vector<int64_t> shape, amounts;
    std::shared_ptr<const Plan> plan;
  };

  std::shared_ptr<const Plan> plan_for(const Input& x, const std::vector<int64_t>& amounts) {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (const Planned& known : plans_) {
      const bool same_type = known.plan->geometry().element_bytes == x.element_bytes;
      if (same_type && known.shape == x.shape && known.amounts == amounts) return known.plan;
    }
    auto plan = std::make_shared<Plan>(Geometry(mode_, x.shape, amounts, x.element_bytes), isa_);
    if (plans_.size() == kMostPlans) plans_.pop_back();
    plans_.push_front({x.shape, amounts, plan});
    return plan;
  }

  const Mode mode_;
  const Isa isa_;
  std::mutex mutex_;
  std::deque<Planned> plans_;
};

// The output has the input's type and rank. Inference is not shown the amounts, so the lengths
// come from the shapes that the model states.
void infer_output(const Api& api, abi::Inference* context) {
  abi::ShapeInfo *input = nullptr, *output = nullptr;
  abi::ElementType type = abi::kAnyType;
  size_t rank = 0;
  check(api.ShapeInferContext_GetInputTypeShape(context, 0, &input));
  check(api.GetTensorElementType(input, &type));
  check(api.GetDimensionsCount(input, &rank));
  if (rank == 0) return;  // which also stands for a rank that is not known
  check(api.CreateTensorTypeAndShapeInfo(&output));
  const ShapeOwner owner(output, api.ReleaseTensorTypeAndShapeInfo);
  check(api.SetTensorElementType(output, type));
  check(api.SetDimensions(output, std::vector<int64_t>(rank, -1).data(), rank));
  // A length with no name would be taken for the number -1, and equal names for equal lengths.
  static std::atomic<uint64_t> named{0};
  std::vector<std::string> names(rank);
  std::vector<const char*> texts;
  for (std::string& name : names) {
    name = "onnxpad_length_" + std::to_string(named++);
    texts.push_back(name.c_str());
  }
  check(api.SetSymbolicDimensions(output, texts.data(), rank));
  check(api.ShapeInferContext_SetOutputTypeShape(context, 0, output));
}

const OrtApi* registered_table = nullptr;  // inference is not handed it

// Older releases crash when they infer shapes for a node whose fill is left out by an empty name.
bool can_infer_shapes(const char* release) {
  char* dot = nullptr;
  return std::strtol(release, &dot, 10) > 1 || (*dot && std::atoi(dot + 1) >= 24);
}

template <bool kCuda>
const OrtCustomOp* pad_op(bool infers_shapes) {
  static const abi::CustomOp op = [&] {
    using abi::Op;
    abi::CustomOp op{};
    op.version = abi::kVersion;
    op.GetName = [](Op) { return "Pad"; };
    op.GetStartVersion = op.GetEndVersion = [](Op) { return 1; };
    op.GetExecutionProviderType = [](Op) -> const char* {
      return kCuda ? "CUDAExecutionProvider" : "CPUExecutionProvider";
    };
    op.GetInputTypeCount = [](Op) -> size_t { return 3; };
    op.GetInputType = [](Op, size_t i) { return i == 1 ? abi::kInt64 : abi::kAnyType; };
    op.GetInputCharacteristic = [](Op, size_t i) {
      return i == 2 ? abi::kOptional : abi::kRequired;
    };
    op.GetInputMemoryType = [](Op, size_t i) {
      return kCuda && i > 0 ? abi::kOnTheHost : abi::kOnTheDevice;
    };
    op.GetOutputTypeCount = [](Op) -> size_t { return 1; };
    op.GetOutputType = [](Op, size_t) { return abi::kAnyType; };
    // To 1.20, onnxruntime refuses a required output of any type beside two such inputs.
    op.GetOutputCharacteristic = [](Op, size_t) { return abi::kOptional; };
    op.CreateKernelV2 = [](Op, const OrtApi* table, const OrtKernelInfo* info, void** kernel) {
      const Api api(table);
      return guarded(api, [&] { *kernel = new Kernel(api, read_mode(api, info)); });
    };
    op.KernelComputeV2 = [](void* opaque, abi::Context* context) {
      Kernel& kernel = *static_cast<Kernel*>(opaque);
      return guarded(kernel.api, [&] { kernel.compute<kCuda>(context); });
    };
    op.InferOutputShapeFn = [](Op, abi::Inference* context) {
      const Api api(registered_table);
      return guarded(api, [&] { infer_output(api, context); });
    };
    if (!infers_shapes) op.InferOutputShapeFn = nullptr;
    op.KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
    return op;
  }();
  return reinterpret_cast<const OrtCustomOp*>(&op);
}

// Sessions point to their domain for as long as they live, so one serves them all.
OrtCustomOpDomain* domain(const Api& api, bool infers_shapes) {
  using Owner = std::unique_ptr<OrtCustomOpDomain, void(ONNXPAD_CALL*)(OrtCustomOpDomain*)>;
  static const Owner shared = [&] {
    registered_table = reinterpret_cast<const OrtApi*>(api.table);
    OrtCustomOpDomain* created = nullptr;
    check(api.CreateCustomOpDomain("onnxpad", &created));
    Owner owner(created, api.ReleaseCustomOpDomain);
    check(api.CustomOpDomain_Add(created, pad_op<false>(infers_shapes)));
#ifdef ONNXPAD_CUDA
    check(api.CustomOpDomain_Add(created, pad_op<true>(infers_shapes)));
#endif
    return owner;
  }();
  return shared.get();
}

}  // namespace
}  // namespace onnxpad

ONNXPAD_EXPORT OrtStatus* ONNXPAD_CALL RegisterCustomOps(OrtSessionOptions* options,
                                                         const OrtApiBase* base) {
  using namespace onnxpad;
  const auto [get_api, get_release] = *reinterpret_cast<const abi::ApiBase*>(base);
  const OrtApi* const table = get_api(abi::kVersion);
  if (!table) {
    const auto create_status = *reinterpret_cast<const decltype(Api::CreateStatus)*>(get_api(1));
    return create_status(abi::kFail, "onnxpad needs a newer onnxruntime");
  }
  const Api api(table);
  const bool infers_shapes = can_infer_shapes(get_release());
  return guarded(api, [&] { check(api.AddCustomOpDomain(options, domain(api, infers_shapes))); });
}

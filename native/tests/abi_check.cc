// Compiles only if ort_abi.h agrees with onnxruntime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "ort_abi.h"

namespace onnxpad::abi {

// Our type, with onnxruntime's enums in place of ours.
template <class T>
struct Theirs {
  using type = T;
};
template <class T>
using theirs = typename Theirs<std::remove_const_t<T>>::type;
template <>
struct Theirs<ErrorCode> {
  using type = OrtErrorCode;
};
template <>
struct Theirs<ElementType> {
  using type = ONNXTensorElementDataType;
};
template <>
struct Theirs<ElementType*> {
  using type = ONNXTensorElementDataType*;
};
template <>
struct Theirs<Need> {
  using type = OrtCustomOpInputOutputCharacteristic;
};
template <>
struct Theirs<Memory> {
  using type = OrtMemType;
};
template <class R, class... A>
struct Theirs<R (*)(A...)> {
  using type = theirs<R> (*)(theirs<A>...);
};

#define SAME_TYPE(Ours, Real, name) \
  static_assert(std::is_convertible_v<decltype(Real::name), theirs<decltype(Ours::name)>>, #name);
#define SAME_FIELD(Ours, Real, name) \
  SAME_TYPE(Ours, Real, name) static_assert(offsetof(Ours, name) == offsetof(Real, name), #name);
#define X(position, name, ...) \
  SAME_TYPE(Api, OrtApi, name) \
  static_assert(offsetof(OrtApi, name) == position * sizeof(void*), #name);

ONNXPAD_ORT_FUNCTIONS(X)
SAME_FIELD(ApiBase, OrtApiBase, GetApi)
SAME_FIELD(ApiBase, OrtApiBase, GetVersionString)
SAME_FIELD(CustomOp, OrtCustomOp, version)
SAME_FIELD(CustomOp, OrtCustomOp, GetName)
SAME_FIELD(CustomOp, OrtCustomOp, GetExecutionProviderType)
SAME_FIELD(CustomOp, OrtCustomOp, GetInputType)
SAME_FIELD(CustomOp, OrtCustomOp, GetInputTypeCount)
SAME_FIELD(CustomOp, OrtCustomOp, GetOutputType)
SAME_FIELD(CustomOp, OrtCustomOp, GetOutputTypeCount)
SAME_FIELD(CustomOp, OrtCustomOp, KernelDestroy)
SAME_FIELD(CustomOp, OrtCustomOp, GetInputCharacteristic)
SAME_FIELD(CustomOp, OrtCustomOp, GetOutputCharacteristic)
SAME_FIELD(CustomOp, OrtCustomOp, GetInputMemoryType)
SAME_FIELD(CustomOp, OrtCustomOp, CreateKernelV2)
SAME_FIELD(CustomOp, OrtCustomOp, KernelComputeV2)
SAME_FIELD(CustomOp, OrtCustomOp, InferOutputShapeFn)
SAME_FIELD(CustomOp, OrtCustomOp, GetStartVersion)
SAME_FIELD(CustomOp, OrtCustomOp, GetEndVersion)
static_assert(sizeof(CustomOp) == sizeof(OrtCustomOp));

template <class Ours, class Real>
constexpr bool same(Ours ours, Real real) {
  return sizeof ours == sizeof real && static_cast<int>(ours) == static_cast<int>(real);
}

static_assert(same(kFail, ORT_FAIL) && same(kInvalidArgument, ORT_INVALID_ARGUMENT));
static_assert(same(kAnyType, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED));
static_assert(same(kInt64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64));
static_assert(same(kRequired, INPUT_OUTPUT_REQUIRED) && same(kOptional, INPUT_OUTPUT_OPTIONAL));
static_assert(same(kOnTheHost, OrtMemTypeCPUInput) && same(kOnTheDevice, OrtMemTypeDefault));
static_assert(std::extent_v<decltype(kElementBytes)> == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4);

}  // namespace onnxpad::abi

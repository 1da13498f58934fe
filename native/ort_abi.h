// The part of onnxruntime's C interface that the library uses. No wheel ships the headers, and
// the interface is frozen once released, so it is declared here: functions by their position in
// the API table. tests/abi_check.cc holds every line of this against the real header.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef _WIN32
#define ONNXPAD_CALL __stdcall
#define ONNXPAD_EXPORT extern "C" __declspec(dllexport)
#else
#define ONNXPAD_CALL
#define ONNXPAD_EXPORT extern "C" __attribute__((visibility("default")))
#endif

struct OrtApi;
struct OrtApiBase;
struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace onnxpad::abi {

constexpr uint32_t kVersion = 17;

enum ErrorCode : int { kFail = 1, kInvalidArgument = 2 };
enum ElementType : int { kAnyType = 0, kInt64 = 7 };
enum Need : int { kRequired = 0, kOptional = 1 };
enum Memory : int { kOnTheHost = -2, kOnTheDevice = 0 };

// By ONNX's number for the type. Strings, and the types after these, have no width in whole bytes.
constexpr int kElementBytes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 8, 16, 2, 1, 1, 1, 1};

using Status = OrtStatus*;
using Context = OrtKernelContext;
using Inference = OrtShapeInferContext;
using ShapeInfo = OrtTensorTypeAndShapeInfo;

// X(position, name, result, parameters...)
#define ONNXPAD_ORT_FUNCTIONS(X)                                                                   \
  X(0, CreateStatus, Status, ErrorCode, const char*)                                               \
  X(26, CreateCustomOpDomain, Status, const char*, OrtCustomOpDomain**)                            \
  X(27, CustomOpDomain_Add, Status, OrtCustomOpDomain*, const OrtCustomOp*)                        \
  X(28, AddCustomOpDomain, Status, OrtSessionOptions*, OrtCustomOpDomain*)                         \
  X(51, GetTensorMutableData, Status, OrtValue*, void**)                                           \
  X(57, CreateTensorTypeAndShapeInfo, Status, ShapeInfo**)                                         \
  X(58, SetTensorElementType, Status, ShapeInfo*, ElementType)                                     \
  X(59, SetDimensions, Status, ShapeInfo*, const int64_t*, size_t)                                 \
  X(60, GetTensorElementType, Status, const ShapeInfo*, ElementType*)                              \
  X(61, GetDimensionsCount, Status, const ShapeInfo*, size_t*)                                     \
  X(62, GetDimensions, Status, const ShapeInfo*, int64_t*, size_t)                                 \
  X(65, GetTensorTypeAndShape, Status, const OrtValue*, ShapeInfo**)                               \
  X(87, KernelInfoGetAttribute_string, Status, const OrtKernelInfo*, const char*, char*, size_t*)  \
  X(88, KernelContext_GetInputCount, Status, const Context*, size_t*)                              \
  X(90, KernelContext_GetInput, Status, const Context*, size_t, const OrtValue**)                  \
  X(91, KernelContext_GetOutput, Status, Context*, size_t, const int64_t*, size_t, OrtValue**)     \
  X(93, ReleaseStatus, void, Status)                                                               \
  X(99, ReleaseTensorTypeAndShapeInfo, void, ShapeInfo*)                                           \
  X(101, ReleaseCustomOpDomain, void, OrtCustomOpDomain*)                                          \
  X(193, KernelContext_GetGPUComputeStream, Status, const Context*, void**)                        \
  X(268, ShapeInferContext_GetInputTypeShape, Status, const Inference*, size_t, ShapeInfo**)       \
  X(270, ShapeInferContext_SetOutputTypeShape, Status, const Inference*, size_t, const ShapeInfo*) \
  X(271, SetSymbolicDimensions, Status, ShapeInfo*, const char**, size_t)                          \
  X(274, KernelContext_ParallelFor, Status, const Context*, void (*)(void*, size_t), size_t,       \
    size_t, void*)

struct Api {
  explicit Api(const OrtApi* table) : table(reinterpret_cast<void* const*>(table)) {}

  void* const* table;
#define X(position, name, Result, ...)            \
  Result(ONNXPAD_CALL* const name)(__VA_ARGS__) = \
      reinterpret_cast<Result(ONNXPAD_CALL*)(__VA_ARGS__)>(table[position]);
  ONNXPAD_ORT_FUNCTIONS(X)
#undef X
};

struct ApiBase {
  const OrtApi*(ONNXPAD_CALL* GetApi)(uint32_t);
  const char*(ONNXPAD_CALL* GetVersionString)();
};

using Op = const OrtCustomOp*;

struct CustomOp {
  uint32_t version;
  void* unused_create;
  const char*(ONNXPAD_CALL* GetName)(Op);
  const char*(ONNXPAD_CALL* GetExecutionProviderType)(Op);
  ElementType(ONNXPAD_CALL* GetInputType)(Op, size_t);
  size_t(ONNXPAD_CALL* GetInputTypeCount)(Op);
  ElementType(ONNXPAD_CALL* GetOutputType)(Op, size_t);
  size_t(ONNXPAD_CALL* GetOutputTypeCount)(Op);
  void* unused_compute;
  void(ONNXPAD_CALL* KernelDestroy)(void*);
  Need(ONNXPAD_CALL* GetInputCharacteristic)(Op, size_t);
  Need(ONNXPAD_CALL* GetOutputCharacteristic)(Op, size_t);
  Memory(ONNXPAD_CALL* GetInputMemoryType)(Op, size_t);
  void* unused_variadic[4];
  Status(ONNXPAD_CALL* CreateKernelV2)(Op, const OrtApi*, const OrtKernelInfo*, void**);
  Status(ONNXPAD_CALL* KernelComputeV2)(void*, Context*);
  Status(ONNXPAD_CALL* InferOutputShapeFn)(Op, Inference*);
  int(ONNXPAD_CALL* GetStartVersion)(Op);
  int(ONNXPAD_CALL* GetEndVersion)(Op);
  void* unused_later[4];
};

}  // namespace onnxpad::abi

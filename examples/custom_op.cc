// Runs a model that uses onnxpad's custom op from C++, with no Python.
//
//   g++ -std=c++17 custom_op.cc -I ORT/include -L ORT/lib -lonnxruntime -o
//   custom_op
//   ./custom_op libonnxpad.so model.onnx
//
// The model has one float input of a fixed size. It is given 0, 1, 2, ... and
// its first output is printed.

#include <onnxruntime_cxx_api.h>

#include <filesystem>
#include <iostream>
#include <numeric>

int main(int count, char** arguments) try {
  if (count != 3) {
    std::cerr << "Usage: custom_op LIBRARY MODEL\n";
    return 2;
  }
  const std::filesystem::path library = arguments[1], model = arguments[2];

  Ort::Env env;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(library.c_str());  // the only line that the op needs
  Ort::Session session(env, model.c_str(), options);

  Ort::AllocatorWithDefaultOptions allocator;
  const auto shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  auto x = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
  float* values = x.GetTensorMutableData<float>();
  std::iota(values, values + x.GetTensorTypeAndShapeInfo().GetElementCount(), 0.0f);

  const auto input = session.GetInputNameAllocated(0, allocator);
  const auto output = session.GetOutputNameAllocated(0, allocator);
  const char* inputs[] = {input.get()};
  const char* outputs[] = {output.get()};
  const auto y = std::move(session.Run({}, inputs, &x, 1, outputs, 1)[0]);
  for (size_t i = 0; i < y.GetTensorTypeAndShapeInfo().GetElementCount(); ++i) {
    std::cout << y.GetTensorData<float>()[i] << '\n';
  }
} catch (const Ort::Exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

// torch.distributed's operators on the simulated GPU. torch's kernel finds the group's backend for CUDA, which is gloo,
// and is handed CPU tensors on the same memory. This cannot be Python: gloo's threads take the GIL under their lock.
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "device.h"

#pragma GCC visibility push(hidden)
namespace simulated {

// gloo's own work would give the CPU's tensors as its results.
struct FinishedWork final : c10d::Work {
  explicit FinishedWork(std::vector<Tensor> results) : results(std::move(results)) { finish(); }
  std::vector<Tensor> result() override { return results; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(ListType::ofTensors());
    future->markCompleted(results);
    return future;
  }
  std::vector<Tensor> results;
};

struct Collective final : c10::OperatorKernel {
  explicit Collective(const OperatorHandle& handle)
      : name(handle.operator_name().name), original(handle.getComputedKernelForDispatchKey(DispatchKey::CUDA)) {}

  void operator()(const OperatorHandle& handle, DispatchKeySet keys, Stack* stack) {
    const size_t count = handle.schema().arguments().size(), first = stack->size() - count;
    consult("collective", name, torch::jit::last(*stack, count));
    const IValue results = (*stack)[first];
    // NCCL counts only the elements of these two tensors, and gloo compares their shapes.
    const bool is_flat = name == "c10d::_allgather_base_" || name == "c10d::_reduce_scatter_base_";
    for (size_t i = first; i < stack->size(); ++i)
      replace_tensors((*stack)[i], [&](const Tensor& tensor) {
        if (!is_on_device(tensor)) return tensor;
        TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == kStrided, "The simulated GPU's collectives carry no sparse tensors.");
        const bool is_only_copied = name.find("reduce") == std::string::npos;
        Tensor host = is_only_copied && isFloat8Type(tensor.scalar_type()) ? on_host(tensor).view(kByte) : on_host(tensor);
        return is_flat && host.is_contiguous() ? host.view(-1) : host;
      });
    original.callBoxed(handle, keys, stack);
    if (name == "c10d::send" || name.starts_with("c10d::recv")) return;  // two ranks may each receive before they send
    stack->back().toCustomClass<c10d::Work>()->wait();
    std::vector<Tensor> tensors;
    each_tensor(results, [&](const Tensor& tensor) { tensors.push_back(tensor); });
    stack->back() = c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<FinishedWork>(std::move(tensors)));
    if (stack->size() - first == 2) (*stack)[first] = results;
  }

  std::string name;
  c10::SafeKernelFunction original;
};

torch::CppFunction collective_kernel(const OperatorHandle& handle) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Collective>(handle));
}
}  // namespace simulated
#pragma GCC visibility pop

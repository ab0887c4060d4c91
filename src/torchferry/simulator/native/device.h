// The simulated device, of either type. The core does not know what a Mac or a GPU can do: Python registers the
// operators and decides every refusal.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <atomic>

constexpr int kMostDevices = 16;

// Python reads and writes these through ctypes, as `Memory` and `State` in core.py.
extern "C" {
struct Memory {
  std::atomic<int64_t> allocated, peak, high_water, ever_allocated;  // bytes
  std::atomic<int64_t> blocks;
  int64_t limit;  // bytes; 0 for none
};
struct State {
  Memory memory[kMostDevices];
  int64_t block_size;         // every allocation counts as a multiple of this
  int64_t largest_buffer;     // bytes
  int64_t largest_workspace;  // a CPU kernel may take this many bytes for itself, however full the device is
  int64_t most_dimensions;
  int64_t missing_types;  // a bit for each ScalarType that cannot be allocated
  int64_t macos;          // major * 100 + minor
  int64_t available;
  int64_t forked;   // from a process that had started Metal
  int64_t started;  // whether the allocator has read its settings, which it does on first use
  int64_t pinned_is_device_memory;
  int (*count_devices)();
};
extern State torchferry_state;
}

#pragma GCC visibility push(hidden)
namespace simulated {
using namespace at;
using torch::jit::Stack;

inline State& state = torchferry_state;
inline DeviceType device_type;
inline DispatchKey device_key;
inline thread_local DeviceIndex current_index = 0;

// The device that a CPU kernel works for, if any. What the kernel allocates must fit in that device's memory.
inline thread_local DeviceIndex served_index = -1;

inline int64_t bit(ScalarType type) { return int64_t{1} << static_cast<int>(type); }
inline bool is_on_device(const Tensor& tensor) { return tensor.device().type() == device_type; }

template <class Visit>
void each_tensor(const IValue& value, Visit visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) each_tensor(item, visit);
  }
}

template <class Replace>
void replace_tensors(IValue& value, Replace replace) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = replace(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      IValue item = list.get(i);
      replace_tensors(item, replace);
      list.set(i, std::move(item));
    }
    value = std::move(list);
  }
}

// ---- device.cpp

// Ask refusals.py, which raises the device's error or returns to let the call go on.
void consult(const char* question, const std::string& subject, ArrayRef<IValue> arguments);
void require_type(ScalarType type);
void require_dimensions(int64_t count);
DeviceIndex device_count();
// The index that a device stands for, which must exist.
DeviceIndex index_of(std::optional<Device> device);
torch::Library& library_for(const std::string& space, DispatchKey key);

// A CUDA build has kernels for the key already, and torch warns about each one that is replaced.
struct NoWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
  c10::WarningUtils::WarningHandlerGuard installed{this};
};

// ---- memory.cpp

// Count a host storage as a device's, for as long as the returned pointer lives.
DataPtr adopt(Storage host, DeviceIndex index);
Allocator* device_allocator();
Allocator* host_allocator();
Allocator* pinned_allocator();
bool is_pinned(const void* data);

// ---- generators.cpp

Generator new_generator(DeviceIndex index);
const Generator& default_generator(DeviceIndex index);
// The generator that a CPU kernel draws from in place of the given one, or of the device's default.
Generator host_generator(const std::optional<Generator>& given, DeviceIndex index);

// ---- host_call.cpp

void run_missing_operator(const OperatorHandle& handle, Stack* stack);
// A CPU tensor that shares the memory of one on the device, and keeps it alive.
Tensor on_host(const Tensor& tensor);

// ---- collectives.cpp

torch::CppFunction collective_kernel(const OperatorHandle& handle);

// ---- hooks.cpp

void register_mac();
void register_gpu();
}  // namespace simulated
#pragma GCC visibility pop

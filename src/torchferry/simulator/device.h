// What the simulated device (device.cpp) offers to the code that runs its operators (host_call.cpp).
// Neither knows what a Mac can do. Python registers the operators and decides every refusal.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <atomic>

// Python reads and writes this through ctypes, as `State` in core.py.
extern "C" {
struct State {
  std::atomic<int64_t> allocated, peak, high_water;
  int64_t limit;          // bytes; 0 for none
  int64_t largest_buffer;  // bytes
  int64_t most_dimensions;
  int64_t missing_types;  // a bit for each ScalarType that cannot be allocated
  int64_t macos;          // major * 100 + minor
  int64_t available;
  int64_t started;  // whether the allocator has read its settings, which it does on first use
  int64_t pinned_is_device_memory;
};
extern State torchferry_state;
}

#pragma GCC visibility push(hidden)
namespace simulated {
using namespace at;
using torch::jit::Stack;

inline State& state = torchferry_state;
inline const Device kDevice(kMPS, 0);

// Set while a CPU kernel works for the device, so that what it allocates counts against the device's memory.
inline thread_local bool in_device_kernel = false;

inline int64_t bit(ScalarType type) { return int64_t{1} << static_cast<int>(type); }

// Ask refusals.py, which raises the Mac's error or returns to let the call go on.
void consult(const char* question, const std::string& subject, ArrayRef<IValue> arguments);
void require_type(ScalarType type);
void require_dimensions(int64_t count);

// Count a host storage as the device's, for as long as the returned pointer lives.
DataPtr adopt(Storage host);
Allocator* device_allocator();
Allocator* host_allocator();

// The generator that a CPU kernel draws from in place of the given one, or of the device's default.
Generator host_generator(const std::optional<Generator>& given);
}  // namespace simulated
#pragma GCC visibility pop

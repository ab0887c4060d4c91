// A real `mps` or `cuda` device whose work the host does: its guard, its streams and events, and its start.
#include "device.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <thread>

State torchferry_state;

#pragma GCC visibility push(hidden)
namespace simulated {

void consult(const char* question, const std::string& subject, ArrayRef<IValue> arguments) {
  static auto refusals = Dispatcher::singleton().findSchemaOrThrow("torchferry_simulator::consult", "");
  c10::impl::GenericList list(AnyType::get());
  for (const auto& argument : arguments) list.push_back(argument);
  Stack stack{question, subject, std::move(list)};
  refusals.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
}

void require_type(ScalarType type) {
  if (state.missing_types & bit(type)) consult("dtype", toString(type), {});
}

void require_dimensions(int64_t count) {
  if (count > state.most_dimensions) consult("dimensions", "", {count});
}

// CUDA's driver reads CUDA_VISIBLE_DEVICES when it is first asked, and never again.
DeviceIndex device_count() {
  static std::atomic<int> counted = -1;
  if (!state.count_devices) return state.available;
  if (counted < 0) counted = state.count_devices();
  return counted;
}

DeviceIndex index_of(std::optional<Device> device) {
  if (device_type == kMPS) return 0;  // a Mac takes any index for its one GPU
  const DeviceIndex index = device && device->has_index() ? device->index() : current_index;
  if (index >= device_count()) consult("ordinal", "", {});
  return index;
}

// Every operator has finished when it returns, so a stream is only a number, and an event is the time of its record.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return device_type; }
  DeviceIndex deviceCount() const noexcept override { return device_type == kMPS ? 1 : device_count(); }
  Device getDevice() const override { return Device(device_type, current_index); }
  void setDevice(Device device) const override { current_index = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index() && device.index() < deviceCount()) current_index = device.index();
  }
  Device exchangeDevice(Device device) const override {
    return Device(device_type, std::exchange(current_index, index_of(device)));
  }
  void synchronizeDevice(const DeviceIndex) const override {}

  static Stream stream(Device device, c10::StreamId id) { return Stream(Stream::UNSAFE, Device(device_type, index_of(device)), id); }
  Stream getStream(Device device) const override { return stream(device, current_streams[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream(device, device_type == kMPS ? 0 : ++streams); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[index_of(next.device())], next.id()));
  }
  void* getStreamNativeHandle(const Stream of) const override { return reinterpret_cast<void*>(of.id()); }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}

  void record(void** event, const Stream&, const DeviceIndex, const c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1));
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  double elapsedTime(void* start, void* end, const DeviceIndex) const override {
    return (reinterpret_cast<int64_t>(end) - reinterpret_cast<int64_t>(start)) / 1e6;
  }

  static inline std::atomic<c10::StreamId> streams = 0;
  static inline thread_local c10::StreamId current_streams[kMostDevices] = {};
};

Tensor empty(IntArrayRef size, std::optional<ScalarType> type, std::optional<Layout>, std::optional<Device> device,
             std::optional<bool> is_pinned, std::optional<MemoryFormat> format) {
  TORCH_CHECK(device_type == kMPS || !is_pinned.value_or(false), "Only dense CPU tensors can be pinned");
  require_dimensions(size.size());
  require_type(c10::dtype_or_default(type));
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_generic(size, device_allocator(), DispatchKeySet(device_key), c10::dtype_or_default(type), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> type, std::optional<Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  require_type(c10::dtype_or_default(type));
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_strided_generic(size, stride, device_allocator(), DispatchKeySet(device_key),
                                           c10::dtype_or_default(type));
}

TORCH_LIBRARY_FRAGMENT(torchferry_simulator, m) { m.def("consult(str question, str subject, Any[] arguments) -> ()"); }

torch::Library& library_for(const std::string& space, DispatchKey key) {
  static auto& libraries = *new std::map<std::pair<std::string, DispatchKey>, torch::Library>;
  return libraries.try_emplace({space, key}, torch::Library::IMPL, space, key, __FILE__, __LINE__).first->second;
}
}  // namespace simulated
#pragma GCC visibility pop

extern "C" void torchferry_start(bool is_a_gpu) {
  using namespace simulated;
  device_type = is_a_gpu ? kCUDA : kMPS;
  device_key = is_a_gpu ? DispatchKey::CUDA : DispatchKey::MPS;
  c10::impl::DeviceGuardImplRegistrar(device_type, new Guard);
  c10::SetAllocator(device_type, device_allocator());
  c10::SetCPUAllocator(host_allocator());
  is_a_gpu ? register_gpu() : register_mac();
  NoWarnings quiet;
  library_for("aten", device_key).impl("empty.memory_format", simulated::empty).impl("empty_strided", simulated::empty_strided);
  if (!is_a_gpu) library_for("_", device_key).fallback(torch::CppFunction::makeFromBoxedFunction<&run_missing_operator>());
}

extern "C" const char* torchferry_type_name(int type) { return c10::toString(static_cast<c10::ScalarType>(type)); }

// A device's autograd thread takes its tasks in turn, so once it has run this one it has let go of all earlier ones.
// This one holds nothing of Python's: a new thread has none of its modes.
extern "C" void torchferry_wait_for_autograd(int index) {
  std::thread([index] {
    try {
      const at::Device device(simulated::device_type, index);
      auto leaf = simulated::empty({0}, at::kFloat, {}, device, {}, {}).set_requires_grad(true);
      leaf.backward(leaf.detach());
    } catch (const std::exception&) {  // as in a forked child, which has no such thread
    }
  }).join();
}
